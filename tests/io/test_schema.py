"""Schema inference: each kind of table that a tool exports, and each ambiguity."""

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from conformae_jax.data.labels import ExistingLabels
from conformae_jax.data.options import Dialect
from conformae_jax.errors import InputError
from conformae_jax.io.formats import inputs
from conformae_jax.io.indexing import read_graph
from conformae_jax.io.schema import tables
from conformae_jax.io.tables import iterate_triple_batches, read_triples


@pytest.fixture(params=[4, 40], ids=["4 rows", "40 rows"])
def triples(request, files):
    return files.generate_triples(request.param, 3 + request.param // 4, 2)


@pytest.fixture
def write_rows(write):
    """Writes a header and a row for each triple, from a template of `s`, `r`, `o` and `i`."""

    def _write_rows(header, template, triples):
        rows = [template.format(s=s, r=r, o=o, i=i, k=i % 2) for i, (s, r, o) in enumerate(triples)]
        return write("\n".join([*filter(None, [header]), *rows]) + "\n")

    return _write_rows


TRIPLE_LAYOUTS = {
    "provenance": ("source,node1,predicate,node2", "paper {k},{s},{r},{o}"),
    "provenance beside target": ("subject,relation,target,source", "{s},{r},{o},paper {k}"),
    "offsets": ("start,end,head,relation,tail", "{i},1{i},{s},{r},{o}"),
    "years": ("from,to,src,dst,type", "199{k},200{k},{s},{o},{r}"),
    "years beside numbered names": ("gene1,relation,gene2,start,end", "{s},{r},{o},199{k},200{k}"),
    "KGX": ("id\tsubject\trelation\tpredicate\tobject\tnegated", "e{i}\t{s}\tRO:{k}\t{r}\t{o}\t"),
    "Gephi": ("Source;Target;Type;Id;Label;Weight", "{s};{o};Undirected;{i};{r};1,0"),
    "Gephi, with edge names": ("Source,Target,Type,Label", "{s},{o},{r},link {i}"),
    "edge ids": ("relationship_id,from_id,to_id,relationship_type", "x{i},{s},{o},{r}"),
    "neo4j-admin": (":START_ID,since:int,:END_ID,:TYPE", "{s},200{k},{o},{r}"),
    "Cypher": ("n.name,type(r),m.name", "{s},{r},{o}"),
    "Neptune": ("~id,~from,~to,~label", "e{i},{s},{o},{r}"),
    "Cytoscape": ("source,interaction,target,selected", "{s},{r},{o},false"),
    "KGTK": ("id\tnode1\tlabel\tnode2", "e{i}\t{s}\t{r}\t{o}"),
    "camel case": ("endNodeId,startNodeId,edgeType,updatedAt", "{o},{s},{r},2021-03-0{k}"),
    "Hetionet": ("source\ttarget\tmetaedge", "{s}\t{o}\t{r}"),
    "RecBole": ("tail_id:token\trelation_id:token\thead_id:token", "{o}\t{r}\t{s}"),
    "a verb between": ("source,verb,target", "{s},{r},{o}"),
    "only the relation named": ("Lake,Relation,River,Score", "{s},{r},{o},0.{i}5"),
    "a flag": ("head,relation,tail,is_inferred", "{s},{r},{o},{k}"),
    "pandas": ("0\t1\t2", "{s}\t{r}\t{o}"),
    "pandas, with an index": (",0,1,2", "{i},{s},{r},{o}"),
    "pandas, saved twice": (",Unnamed: 0,head,relation,tail", "{i},{i},{s},{r},{o}"),
    "R": ('"V1" "V2" "V3"', '"{s}" "{r}" "{o}"'),
    "Excel's directive": ("sep=|\nhead|relation|tail", "{s}|{r}|{o}"),
    "a commented header": ("# dump\n#head\ttail\trelation", "{s}\t{o}\t{r}"),
    "pipes": ("", "{s}|{r}|{o}"),
    "relation last": ("", "{s}\t{o}\t{r}"),
    "relation first": ("", "{r}\t{s}\t{o}"),
    "confidences": ("", "{s}\t{r}\t{o}\t0.{i}5"),
    "dates": ("", "{s}\t{r}\t{o}\t2014-05-1{k}"),
    "an index": ("", "{i},{s},{r},{o}"),
    "a title": ("Rivers\n", "{s},{r},{o}"),
}


@pytest.mark.parametrize("layout", TRIPLE_LAYOUTS)
def test_a_layout_gives_the_same_triples(write_rows, read_facts, triples, layout):
    assert read_facts(write_rows(*TRIPLE_LAYOUTS[layout], triples)) == set(triples)


EDGE_LAYOUTS = [
    ("from,to", "{s},{o}"),
    ("", "{s}\t{o}"),
    ("Weight,Target,Source", "{i},{o},{s}"),
    ("src,score,dst", "{s},0.{i}5,{o}"),
    ("protein1,protein2,combined_score", "{s},{o},{i}0"),
    ("lake,river,rating", "{s},{o},{i}.5"),
    ("Source,Target,Type,Id,Label,timeset,Weight", "{s},{o},Directed,{i},,,1"),
    ("source,target,timestamp", "{s},{o},16000{i}"),
    ("", "{s};{o};0,{i}5"),
    ("", "{s}\t0.{i}5\t{o}"),
]


@pytest.mark.parametrize(("header", "template"), EDGE_LAYOUTS)
def test_an_edge_list_has_one_relation(write_rows, read_facts, triples, header, template):
    expected = {(s, "related_to", o) for s, _, o in triples}
    assert read_facts(write_rows(header, template, triples)) == expected


@pytest.mark.parametrize(
    "contents",
    [
        "# Directed graph: roads\n# Nodes: 3 Edges: 3\n# FromNodeId\tToNodeId\n0\t1\n1\t2\n2\t0\n",
        "% asym unweighted\n% 3 3 3\n0 1\n1  2 \n2 0\n",
        "0 1 {}\n1 2 {}\n2 0 {}\n",
        "0 1 {'weight': 4}\n1 2 {'weight': 1}\n2 0 {'weight': 2}\n",
        "0 1 0.5\n1 2 1.0\n2 0 2.5\n",
        "0,1\n1,2\n2,0\n",
    ],
)
def test_edge_lists_of_integer_ids(write, read_facts, contents):
    assert read_facts(write(contents)) == {(s, "related_to", o) for s, o in ("01", "12", "20")}


@pytest.mark.parametrize(
    ("header", "template", "message", "remedy"),
    [
        ("lake,relation,target,source", "{s},{r},x{o},paper", "subject may be", None),
        ("source,lake,relation,target", "paper,{s},{r},x{o}", "subject may be", None),
        ("user,item,rating", "{i},{k},{k}.5", "prefix each id", None),
        ("", "{i} 1{i} 16000{i}", "weights", {"columns": ("1", "none", "2")}),
        ("lake,relation,river,start,end", "{s},{r},{o},199{k},200{k}", "ambiguous", None),
        ("head,relation,tail,subject,object", "{s},{r},{o},{o},{s}", "entities may be", None),
        ("source,target,basin,flow", "{s},{o},b{k},{r}", "which is the relation", None),
        ("head,relation", "{s},{r}", "missing", None),
        ("", "{s},x{o},{r}", "columns=1,3,2", {"columns": ("1", "3", "2")}),
        ("", "{s},{o},1{i}", "weight.*columns=1,none,2", {"columns": ("1", "none", "2")}),
        ("head,relation,tail,ok", "{s},{r},{o},{k}", "truth_column=ok", {"truth_column": "ok"}),
        ("source,target,label", "{s},{o},{k}", "relation ids", {"truth_column": "label"}),
        ("head,relation,tail,label", "{s},{r},{o},0", "every row", {"truth_column": "none"}),
        ("0,1,2", "1{i},{k},2{i}", "header of pandas", {"header": True}),
        ("user_id,relation,item_id", "{i},{r},{k}", "prefix each id", None),
        ("head,relation,tail", "1.2345{k}E+11,{r},{o}", "rounded", None),
        ("head,relation,tail", "{s},{r},#N/A", "error value", None),
    ],
)
def test_an_ambiguity_is_an_error(write_rows, read_facts, files, header, template, message, remedy):
    path = write_rows(header, template, files.generate_triples())
    with pytest.raises(InputError, match=message):
        read_facts(path)
    assert not remedy or read_facts(path, **remedy)


def test_a_header_whose_names_are_also_entities_is_an_error(write, read_facts):
    with pytest.raises(InputError, match="may be a header"):
        read_facts(write("source,target\nsource,a\na,target\n"))


def test_a_header_that_the_values_contradict_is_an_error(write_rows, read_facts, files):
    with pytest.raises(InputError, match="columns=head,tail,relation"):
        read_facts(write_rows("head,relation,tail", "{s},{o},{r}", files.generate_triples()))


@pytest.mark.parametrize(
    "rows",
    [
        [("e1", "likes", "e2"), ("e2", "hates", "e3"), ("e3", "knows", "e4")],
        [("start", "precedes", "end"), ("draft", "precedes", "review"), ("a", "precedes", "b")],
        [(f"p{i}", "born", str(1950 + i)) for i in range(9)],
        [(f"p{i}", "code", f"250.{i}1") for i in range(9)],
        [(f"e{i % 4}", f"r{i}", f"e{(i + 1) % 4}") for i in range(12)],
        [*[("hub", f"r{i}", f"x{i}") for i in range(4)][:3], ("hub", "r0", "y")],
        [("#python", "near", "#rust"), ("#rust", "near", "#go"), ("%d", "near", "#go")],
        [("a", "r", "b")],
        [('{"a": 1}', "r", "b"), ("b", "r", "c")],
        [("<Ann>", "<knows>", "<Bo>"), ("<Bo>", "<knows>", "<Cy>")],
    ],
)
def test_triples_that_resemble_another_layout(write, files, read_facts, rows):
    assert read_facts(write(files.format_text(rows, "\t"))) == set(rows)


@pytest.mark.parametrize(
    ("name", "true", "false"),
    [("label", 1, -1), ("y", 1.0, 0.0), ("is_true", "TRUE", "FALSE"), ("negated", "", "True")],
)
@pytest.mark.parametrize("has_header", [True, False])
def test_false_rows_are_negatives(write, files, labelled, triples, name, true, false, has_header):
    negatives = [(s, r, s) for s, r, _ in triples[:2]]
    if name == "negated" and not has_header:
        true, false = "yes", "no"
    rows = [(*x, true) for x in triples] + [
        (*x, false) for x in [*negatives, ("new", *triples[0][1:])]
    ]
    path = write(files.format_text([("head", "relation", "tail", name)] * has_header + rows))
    for dialect in (Dialect(), Dialect(columns=("1", "2", "3"))):
        graph = read_graph(path, dialect)
        assert set(labelled(graph, graph.train)) == set(triples)
        assert labelled(graph, graph.negatives) == negatives
    assert [x for batch in iterate_triple_batches(path) for x in batch] == [x[:3] for x in rows]


def test_an_invalid_truth_label_is_an_error(write, read_facts):
    with pytest.raises(InputError, match=r"line 4: the truth label 'maybe'"):
        read_facts(write("head,relation,tail,label\na,r,b,1\nb,r,c,0\nc,r,a,maybe\n"))
    with pytest.raises(InputError, match="`truth_column` selects 'lable'"):
        read_facts(write("head,relation,tail,label\na,r,b,1\n"), truth_column="lable")


def test_the_sample_covers_a_sorted_file(write, files, monkeypatch):
    monkeypatch.setattr(tables, "_SAMPLE_ROW_COUNT", 100)
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 4096)
    rows = [(f"e{i}", "r", f"e{i + 1}", int(i < 1500)) for i in range(2000)]
    with pytest.raises(InputError, match="truth_column=ok"):
        read_triples(write(files.format_text([("head", "relation", "tail", "ok"), *rows])))


TYPED_ROWS = [
    ("lake", 1, "Alder", "feeds", "river", 1, "Birch"),
    ("river", 1, "Birch", "feeds", "lake", 2, "Cedar"),
]


@pytest.mark.parametrize(
    "header",
    [
        "head_type,head_id,head_name,relation,tail_type,tail_id,tail_name",
        "x_type,x_id,x_name,relation,y_type,y_id,y_name",
        "type1,id1,name1,relation,type2,id2,name2",
        "fromCategory,fromId,fromLabel,type,toCategory,toId,toLabel",
    ],
)
def test_ids_that_restart_for_each_type(write, files, header):
    path = write(files.format_text([header.split(","), *TYPED_ROWS]))
    for dialect in (Dialect(), Dialect(columns=("2", "4", "6"))):
        graph = read_graph(path, dialect)
        assert graph.entities == ("lake:1", "lake:2", "river:1")
        assert graph.names == ("Alder", "Cedar", "Birch")
    one_row = write(f"{header}\nlake,2,Cedar,feeds,river,1,Birch\n")
    labels = ExistingLabels(graph.entities, graph.relations)
    assert list(iterate_triple_batches(one_row, Dialect(), labels)) == [
        [("lake:2", "feeds", "river:1")]
    ]


@pytest.mark.parametrize(
    ("contents", "entities"),
    [
        (":START_ID(User),:END_ID(Film),:TYPE\n1,1,saw\n2,1,saw\n", ("Film:1", "User:1", "User:2")),
        ("src_type,src_id,relation,dst_type,dst_id\na,1,r,b,2\nb,2,r,a,3\n", ("1", "2", "3")),
        ("head,head_type,relation,tail,tail_type\nA,city,r,B,land\nB,area,r,A,city\n", ("A", "B")),
        ("head,relation,tail\n1,r,2.0\n2,r,3.0\n", ("1", "2", "3")),
        ("_id,_labels,_start,_end,_type\n7,:A,,,\n8,:A,,,\n,,7,8,R\n", ("7", "8")),
    ],
)
def test_entity_identity(write, contents, entities):
    assert read_graph(write(contents), Dialect()).entities == entities


def test_rows_may_omit_only_unused_trailing_fields(write, read_facts):
    contents = "head,relation,tail,year,note\na,r,b,1990,x\nb,r,c\nc,r,a,1991\n"
    assert read_facts(write(contents)) == {tuple("arb"), tuple("brc"), tuple("cra")}
    with pytest.raises(InputError, match="line 5: expected 5 fields but found 3"):
        read_facts(write(contents + "a,c,1992\n"))


def test_rows_of_units_and_totals_are_not_triples(write, read_facts):
    contents = "head,relation,tail,flow\n,,,m3/s\na,r,b,1\nb,r,c,2\nTotal,,,3\n"
    assert read_facts(write(contents)) == {tuple("arb"), tuple("brc")}


def test_known_relations_determine_the_order(write):
    table = read_triples(write("x,y,feeds\n"), Dialect(), ExistingLabels("ab", ["feeds"]))
    assert table.to_pylist() == [{"subject": "x", "relation": "feeds", "object": "y"}]
    with pytest.raises(InputError, match="no relation column"):
        read_triples(write("a,b\n"), Dialect(), ExistingLabels("ab", ["feeds"]))


def test_float_ids(tmp_path, read_facts):
    def read_tails(tails):
        columns = {"head": [98765432101, 5], "relation": ["r", "r"], "tail": tails}
        parquet.write_table(pa.table(columns), tmp_path / "graph.parquet")
        return read_facts(tmp_path / "graph.parquet")

    assert read_tails([5.0, 98765432101.0]) == {
        ("98765432101", "r", "5"),
        ("5", "r", "98765432101"),
    }
    with pytest.raises(InputError, match="row 2: the object is empty"):
        read_tails([5.0, float("nan")])
    with pytest.raises(InputError, match=r"row 1: .*exact id"):
        read_tails(pa.array([98765432101.0, 5.0], pa.float32()))
    frame = pd.DataFrame({"head": ["a", 98765432101.0], "relation": "r", "tail": [98765432101, 1]})
    assert read_facts(frame) == {("a", "r", "98765432101"), ("98765432101", "r", "1")}

"""Tables 2 and 6 to 14."""

import dataclasses
from collections.abc import Iterator

from experiments import measures, tables
from experiments.study import RunGroup, Study, main, request_extra

_SCORES = {
    "nmi": "NMI",
    "ami": "AMI",
    "largest_types_nmi": "NMI, 100 largest types",
    "matched_types_nmi": "NMI, matched types",
}
_VARIANTS = {"baseline": "clustered embeddings", "default": "roles"}
_HEADINGS = {"concepts": "Concepts", "best": "Best matches", "worst": "Worst matches"}


def run_experiment(study: Study) -> str:
    """Examples of concepts, and their agreement with the graph's known types, if it has any."""
    count = measures.count_scored_concepts(study.sweep.graph)
    groups, resolve_settings = [], study.sweep.resolve_settings
    for index, model in enumerate(study.iter_models()):
        own_groups = [
            dataclasses.replace(x, variant=_VARIANTS.get(x.arm, ""))
            for x in study.make_groups(*model)
        ]
        # Appendix D starts both methods from as many clusters of paths as there are types.
        for arm in (x for x in ("conforma", "conformae") if count and x in study.axes.arms):
            group = study.make_group(
                arm, *model, "from paths", first_concepts="paths", num_concepts=count
            )
            settings = resolve_settings(group.runs[0])
            own_groups = [x for x in own_groups if resolve_settings(x.runs[0]) != settings]
            own_groups.append(group if index else request_extra(group, study.measures.examples))
        groups += [request_extra(x, _get_score_field(study, x), len(x.runs)) for x in own_groups]
    study.collect_rows(groups)
    blocks = [_format_agreement(study, groups)]
    blocks += [block for group in groups for block in _format_examples(study, group)]
    return tables.format_page(study, "Concepts (Tables 2 and 6 to 14)", groups, *blocks)


def _get_score_field(study: Study, group: RunGroup) -> str:
    return study.measures.embedding_scores if group.arm == "baseline" else study.measures.concepts


def _format_agreement(study: Study, groups: list[RunGroup]) -> str:
    num_types = len(study.sweep.graph.types or ())
    if not num_types:
        return "The graph has no known types to score its concepts against. Give --types."
    results = []
    for group in groups:
        field = _get_score_field(study, group)
        rows = [row for row in group.rows if field in row]
        results.append((dataclasses.replace(group, rows=rows), [row[field] for row in rows]))
    names = [name for name in _SCORES if any(name in x for _, scores in results for x in scores)]
    lines = []
    for group, scores in results:
        in_use = tables.format_mean([x["in_use"] for x in scores], ".0f")
        lines.append([*tables.format_group(group), in_use])
        for name in names:
            text = tables.format_interval([x[name] for x in scores], ".3f")
            lines[-1].append(tables.append_paper_value(text, study, "concepts", group, name))
    header = [*tables.GROUP_HEADER, "Concepts in use", *(_SCORES[name] for name in names)]
    return (
        f"Agreement with {num_types:,} known types. The paper's figures are in parentheses; it "
        "has 14 groups for UMLS, and its own extract of 3,800 types for FB15k-237.\n\n"
        + tables.format_table(header, lines)
    )


def _format_examples(study: Study, group: RunGroup) -> Iterator[str]:
    results = [row[study.measures.examples] for row in group.rows if study.measures.examples in row]
    for category, concepts in results[0].items() if results else ():
        model, method, _ = tables.format_group(group)
        lines = [
            [name, size, "; ".join(members), *match[:1], *(f"{x:.3f}" for x in match[1:])]
            for name, size, members, *match in concepts
        ]
        header = ["Concept", "Size", "Typical members", "Nearest type", "Jaccard index"]
        yield f"## {_HEADINGS[category]} of {method}, {model}"
        yield tables.format_table(header[:3] if category == "concepts" else header, lines)


if __name__ == "__main__":
    raise SystemExit(main(run_experiment))

import dataclasses
import re

from conformae_jax.artifacts import outputs
from conformae_jax.reports import answers


def render_section(model, directory):
    outputs.write_outputs(directory, model, names=["report.html"])
    page = (directory / "report.html").read_text("utf-8")
    return re.search(r'<section id="answers">.*?</section>', page, re.S)[0]


def test_the_report_shows_links_suspects_and_reliability_as_text(demo_model, tmp_path):
    names = tuple(f"<script>{label}" for label in demo_model.entities)
    model = demo_model.replace(graph=dataclasses.replace(demo_model.graph, names=names))
    section = render_section(model, tmp_path)
    assert section.count("<li>") == 20
    assert "Path: " in section and "<circle" in section
    assert "&lt;script&gt;" in section and "<script" not in section


def test_a_large_graph_with_no_calibration_names_the_commands(quick_model, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "_MAX_AUDITED_FACTS", 10)
    section = render_section(quick_model.replace(calibration=None), tmp_path)
    assert "too large to audit" in section and "conformae discover" in section
    assert "<li>" not in section and "<svg" not in section

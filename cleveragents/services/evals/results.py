"""Trial results, as totals by model and as JUnit XML."""

import re
from typing import Any
from xml.etree import ElementTree

from cleveragents.services.evals.trial import TrialResult

INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def summarize_by_model(trials: list[TrialResult]) -> list[dict[str, Any]]:
    models = dict.fromkeys(trial.model for trial in trials)
    return [_summarize_trials(model, [trial for trial in trials if trial.model == model]) for model in models]


def _summarize_trials(model: str, trials: list[TrialResult]) -> dict[str, Any]:
    passed_count, costs = sum(trial.passed for trial in trials), [trial.usage["cost_usd"] for trial in trials]
    return {
        "model": model,
        "passed": passed_count,
        "total": len(trials),
        "pass_rate": round(passed_count / len(trials), 4),
        "cost_usd": None if None in costs else round(sum(costs), 6),
        "seconds": round(sum(trial.seconds for trial in trials), 2),
    }


def render_junit_xml(trials: list[TrialResult]) -> bytes:
    def add_element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {key: str(value) for key, value in attributes.items()})

    root = ElementTree.Element("testsuites", name="cleveragents eval")
    for total in summarize_by_model(trials):
        model, count, failure_count = total["model"], total["total"], total["total"] - total["passed"]
        suite = add_element(root, "testsuite", name=model, tests=count, failures=failure_count, time=total["seconds"])
        for trial in (trial for trial in trials if trial.model == model):
            case = add_element(suite, "testcase", classname=model, name=trial.scenario, file=trial.file)
            case.set("time", str(trial.seconds))
            if not trial.passed:
                failure = add_element(case, "failure", message=trial.problems[0].partition("\n")[0])
                failure.text = "\n".join(trial.problems)
    ElementTree.indent(root)
    text = INVALID_XML_CHARACTERS.sub("\ufffd", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()

"""JUnit XML: a suite for each arm. In a comparison stock is expected to fail, and passes."""

from __future__ import annotations

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from rankstep.report.stored_run import StoredRun
from rankstep.stress.options import STOCK

_TAGS = {"hang": "failure", "violation": "failure", "inconclusive": "error"}
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_text(run: StoredRun) -> str:
    root = Element("testsuites", name=f"rankstep stress: {run.tested}")
    compared = len(run.summary["options"].get("arms", ())) > 1
    for arm in dict.fromkeys(str(result["arm"]) for result in run.results):
        suite = SubElement(root, "testsuite", name=arm)
        for result in (result for result in run.results if result["arm"] == arm):
            case = SubElement(suite, "testcase", classname=arm, name=str(result["scenario"]))
            case.set("time", str(result["seconds"]))
            findings = "\n".join(map(str, result["findings"]))
            tag = _TAGS.get(result["verdict"])
            if tag and not (compared and arm == STOCK):
                SubElement(case, tag, message=result["verdict"]).text = findings
            output = f"{result['verdict']} after {result['cycles']} cycles on {run.tested}"
            SubElement(case, "system-out").text = f"{output}\n{findings}".strip()
        suite.set("tests", str(len(suite)))
        for tag in ("failure", "error"):
            suite.set(f"{tag}s", str(len(suite.findall(f"*/{tag}"))))
    indent(root)
    return _NOT_XML.sub(
        "?", f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'
    )

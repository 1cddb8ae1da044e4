"""usage: pydantic_suite.py CASES RUNS [JOBS]. Run the benchmark's cases with pydantic-evals."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from openai import AsyncOpenAI
from pydantic_evals import Case, Dataset
from pydantic_evals.evaluators import Evaluator

client = AsyncOpenAI()


@dataclass
class Checks(Evaluator):
    def passes_checks(self, case, reply):
        has_expected_text = case["must_contain"] in reply and case["must_not_contain"] not in reply
        return has_expected_text and len(reply.split()) <= case["max_words"]

    async def evaluate(self, ctx):
        return self.passes_checks(ctx.metadata, ctx.output)


async def fetch_reply(prompt):
    messages = [{"role": "user", "content": prompt}]
    completion = await client.chat.completions.create(model="m", messages=messages)
    return completion.choices[0].message.content


def main(cases_path, run_count, job_count=0):
    entries = map(json.loads, Path(cases_path).read_text().splitlines())
    cases = [Case(name=entry["id"], inputs=entry["prompt"], metadata=entry) for entry in entries]
    dataset = Dataset(name="suite", cases=cases, evaluators=[Checks()])
    report = dataset.evaluate_sync(
        fetch_reply, repeat=int(run_count), max_concurrency=int(job_count) or None
    )
    report.print()
    if report.failures:
        return 1
    return 0 if all(case.assertions["Checks"].value for case in report.cases) else 1


sys.exit(main(*sys.argv[1:]))

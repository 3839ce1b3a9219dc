"""The steps of docs/agents.md, with a tiny model in place of its real one."""

import json
from pathlib import Path

import pytest
from support import Command, Run

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text()
PROJECT = """
async def solve(client, question):
    reply = await client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": question}], max_tokens=4
    )
    return str(len(reply.choices[0].message.content or "") % 2)
"""


@pytest.mark.slow
def test_from_an_agent_to_a_trained_one(job, model):
    for name, language in (("train_agent.py", "python"), ("agent.yaml", "yaml")):
        job.file(name, PAGE.split(f"```{language}\n# {name}\n")[1].split("```")[0])
    job.file("my_project.py", PROJECT)
    for name in ("train.jsonl", "val.jsonl"):
        job.file(name, "".join(json.dumps({"prompt": f"task {n}", "answer": "0"}) + "\n" for n in range(4)))
    tiny = (
        f"model.path={model('llama')}",
        "rollout.max_new_tokens=32",
        "data.max_prompt_tokens=64",
        "trainer.steps=1",
    )
    commands = PAGE.split("```bash\n")[1].split("```")[0].splitlines()
    before, _, after = (
        Command(*line.split()[1:], *(tiny if "yaml" in line else ()), cwd=job.folder).finish()
        for line in commands
    )
    assert "pass@1" in before and "pass@1" in after
    run = Run(job.folder / "runs/agent")
    assert {episode["reward"] for episode in run.episodes()} == {0, 1}
    assert run.column("actor/grad_norm")[0] > 0

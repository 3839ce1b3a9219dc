"""The manual against the product: its links, names, keys, commands and quoted messages."""

import ast
import inspect
import pkgutil
import re
import shlex
from functools import cache

import pytest
import typer.main
import yaml
from manual import ROOT, first_column, metric_names, requiring_listed_metrics, spans, unlisted_metrics

import archspan
import archspan.bridge
from archspan import api, cli
from archspan.algorithms.advantages import Rollouts
from archspan.algorithms.losses import Tokens
from archspan.config.layout import Layout
from archspan.recipes import RECIPES, load_rl
from archspan.rollout.conversation import Conversation
from archspan.rollout.reply import Reply
from archspan.trainer.events import Event
from archspan.trainer.groups import Group, Outcome
from archspan.trainer.row_order import Draw
from archspan.trainer.run_folder import RunFolder

AT_TOP = (ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md")
PAGES = {path: path.read_text() for path in (*AT_TOP, *ROOT.glob("docs/*.md"))}
FENCED = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
# The objects that a user's code is given, by the names that the manual has for them.
GIVEN = {
    "conversation": Conversation,
    "reply": Reply,
    "event": Event,
    "group": Group,
    "episode": Outcome,
    "draw": Draw,
    "batch": Rollouts,
    "tokens": Tokens,
    "bridge": archspan.bridge.AutoBridge,
}
REFERENCE = first_column("python.md", "Name")


def prose(text):
    return FENCED.sub("", text)


def blocks(language):
    return [body for text in PAGES.values() for kind, body in FENCED.findall(text) if kind == language]


def anchors(text):
    headings = re.findall(r"^#+ (.*)", prose(text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(PAGES[path])):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


def test_every_link_leads_somewhere():
    broken = [
        f"{path.name}: {target.name}#{anchor}"
        for path in PAGES
        for target, anchor in links(path)
        if not target.exists() or (anchor and anchor not in anchors(PAGES[target]))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert not set(ROOT.glob("docs/*.md")) - {target for target, _ in links(ROOT / "README.md")}


def parameters(function):
    """As the reference writes them: without `self` and without annotations."""
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare))[1:-1]


def has_attribute(kind, name):
    """One that `__init__` sets cannot be seen on the class."""
    if hasattr(kind, name) or name in inspect.get_annotations(kind):
        return True
    return bool(re.search(rf"self\.{name}\b", inspect.getsource(kind.__init__)))


def test_the_python_reference_has_the_real_signatures():
    for entry in REFERENCE:
        name, is_call, listed = entry.removesuffix(")").partition("(")
        owner, _, attribute = name.partition(".")
        if owner in GIVEN and not is_call:
            assert has_attribute(GIVEN[owner], attribute), entry
            continue
        found = getattr(GIVEN[owner], attribute) if owner in GIVEN else pkgutil.resolve_name(name)
        if listed.endswith(", ..."):
            required = [p.name for p in inspect.signature(found).parameters.values() if p.default is p.empty]
            shown = re.findall(r"(?:^|, )(\w+)", listed)
            real = [parameter for parameter in inspect.signature(found).parameters if parameter != "self"]
            assert shown == real[: len(shown)] and set(required) <= {"self", *shown}, entry
        elif is_call:
            assert listed == parameters(found), entry


def test_the_python_reference_has_every_name_that_is_exported_or_shown():
    wanted = {
        f"{module.__name__}.{name}" for module in (archspan, archspan.bridge) for name in module.__all__
    }
    for body in blocks("python"):
        for module, names in re.findall(r"^from (archspan\S*) import (.*)", body, re.MULTILINE):
            wanted.update(f"{module}.{name}" for name in names.split(", "))
    code = [*blocks("python"), *(span for text in PAGES.values() for span in spans(prose(text)))]
    for text in code:
        if not text.startswith("from archspan"):
            wanted.update(re.findall(r"^archspan(?:\.\w+)+", text))
        wanted.update(re.findall(rf"(?<![\w./])(?:{'|'.join(GIVEN)})\.\w+", text))
    # A file, and an attribute of OpenAI's reply.
    wanted -= {"archspan.json", "reply.choices"}
    listed = {entry.partition("(")[0] for entry in REFERENCE}
    modules = {name.rsplit(".", dots)[0] for name in listed for dots in (1, 2)}
    assert not {name for name in wanted - listed - modules if not name.endswith(".py")}
    assert set(first_column("python.md", "Keyword")) == set(api.KEYS)


@cache
def source_strings():
    """Every string in the source, with `…` for each value in an f-string."""
    strings = []
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.JoinedStr):
                strings.append("".join(p.value if isinstance(p, ast.Constant) else "…" for p in node.values))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.append(node.value)
    return strings


def test_troubleshooting_quotes_real_messages():
    messages = first_column("troubleshooting.md", "Message")
    assert len(messages) > 20
    text = "\n".join(string.replace("\n", " ") for string in source_strings())
    for message in messages:
        parts = [re.escape(part.strip()) for part in message.split("…") if part.strip()]
        assert re.search(".*".join(parts), text), message


def test_the_metric_reference_has_no_name_that_the_source_lacks():
    words = set(re.findall(r"\w+", " ".join(source_strings())))
    # These are put together from two strings.
    built = {"update_critic", "top_k_mass", "student_top_k_mass"}
    for name in metric_names():
        without_unit = name.removesuffix("_s") if name.startswith("plan/") else name
        assert set(re.findall(r"\w+", without_unit)) <= words | built | {"SOURCE", "KEY", "N"}, name


def test_a_metric_that_the_reference_lacks_is_noticed(tmp_path):
    assert unlisted_metrics(["reward/max", "val/a/b/acc/mean", "actor/new"]) == ["actor/new"]
    folder = object.__new__(RunFolder)
    folder.path = tmp_path
    with pytest.raises(AssertionError, match="actor/new"), requiring_listed_metrics():
        folder.add_metrics({"step": 1, "actor/new": 0.0})


def test_every_setting_that_a_page_names_exists():
    keys = set(first_column("config.md", "Key")) | {f"parallel.{size}" for size in vars(Layout())}
    sections = {key.partition(".")[0] for key in keys}
    unknown = set()
    for path, text in PAGES.items():
        if path.name == "from-verl.md":  # verl has sections with the same names
            continue
        for name in re.findall(rf"(?<![\w./-])(?:{'|'.join(sections)})(?:\.\w+)+", text):
            is_file = name.endswith((".py", ".md"))
            if not is_file and not any(
                f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.") for key in keys
            ):
                unknown.add(name)
    # A column of verl's data, a method of a Megatron model, and a prefix of tensors' names.
    assert not unknown - {"reward_model.ground_truth", "model.pack", "model.language_model"}


def test_every_command_that_a_page_shows_parses():
    commands = typer.main.get_command(cli.app).commands
    lines = [line for body in blocks("bash") for line in body.replace("\\\n", "").splitlines()]
    shown = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("archspan ")]
    assert len(shown) > 30
    for name, *arguments in shown:
        commands[name].make_context(name, arguments)


def test_every_recipe_is_listed():
    assert set(first_column("config.md", "Recipe")) == set(RECIPES)


def test_the_whole_configs_of_the_pages_load():
    configs = [yaml.safe_load(body) for body in blocks("yaml") if re.match(r"# \w+\.yaml\n", body)]
    assert len(configs) >= 3
    for config in configs:
        load_rl(config)

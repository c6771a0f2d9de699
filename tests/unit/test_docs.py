"""The manual's links, commands, options and keys, checked against the code."""

import re
import textwrap
from functools import cache
from pathlib import Path

import click
import pytest

from cri_shim.cli.main import main
from cri_shim.config import schema
from cri_shim.config.loader import load_config
from cri_shim.registry.hosts_config import read_hosts_config
from cri_shim.registry.types import Credentials

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
# At the start of a command, or after sudo or another command that runs one.
INVOCATION_PATTERN = re.compile(
    r"(?:^|\$ |sudo |[|&(] ?|=yes |--ipc |rootless |exec cri-shim )\s*(?=cri-shim ([^|&<>#)\n]+))",
    re.MULTILINE,
)
# A kernel module, and a key of Prometheus.
EXTERNAL_NAMES = {"br_netfilter", "rule_files"}
METRIC_AFFIX_PATTERN = re.compile(r"^(?:cri_shim_)?(?:container_|lazy_|pull_)?|_total$")
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def list_code_blocks(page, *languages):
    blocks = CODE_BLOCK_PATTERN.findall(page.read_text())
    return [textwrap.dedent(text) for language, text in blocks if language in languages]


def list_code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", read_prose(page))]


def list_shell_snippets(page):
    blocks = list_code_blocks(page, "sh", "console")
    return [*(block.replace("\\\n", " ") for block in blocks), *list_code_spans(page)]


def list_headings(page):
    return re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)


def list_anchors(page):
    return {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in list_headings(page)}


def list_invocations(page):
    """Return the arguments of each `cri-shim` command line in `page`."""
    snippets = list_shell_snippets(page)
    return [match.split() for text in snippets for match in INVOCATION_PATTERN.findall(text)]


def resolve_command(arguments):
    """Return the subcommand that `arguments` name, and the arguments after its name."""
    command = main
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        _, command, arguments = command.resolve_command(click.Context(command), arguments)
    return command, arguments


def list_command_names(prefix=()):
    command, _ = resolve_command(list(prefix))
    if not isinstance(command, click.Group):
        return [prefix]
    return [names for name in command.commands for names in list_command_names((*prefix, name))]


@cache
def read_source():
    patterns = ("cri_shim/**/*.py", "protos/*.proto", "testing/*.py", "pyproject.toml")
    return "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


@for_each_page
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", read_prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / (name or page.name)
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(link)
    assert broken_links == []


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/*.md") if f"](docs/{page.name})" not in readme] == []


@for_each_page
def test_commands_and_options_exist(page):
    for invocation in list_invocations(page):
        command, arguments = resolve_command(invocation)
        context = click.Context(command, **command.context_settings)
        command.make_parser(context).parse_args(arguments)  # raises for an unknown option


@pytest.mark.parametrize("names", list_command_names(), ids=" ".join)
def test_every_command_and_option_is_documented(names):
    pages = [
        page
        for page in PAGES
        if any(tuple(arguments[: len(names)]) == names for arguments in list_invocations(page))
    ]
    assert pages
    text = "\n".join(page.read_text() for page in pages)
    key_flags = {f"--{key.name.replace('_', '-')}" for key in next(schema.list_tables()).keys}
    options = {flag for option in resolve_command(list(names))[0].params for flag in option.opts}
    undocumented = {flag for flag in options if flag.startswith("--") and flag not in text}
    assert undocumented - key_flags - {"--config"} == set()


@for_each_page
def test_toml_examples_load(page, tmp_path):
    for index, example in enumerate(list_code_blocks(page, "toml")):
        directory = tmp_path / str(index)
        if hosts_path := re.match(r"# \S+/certs\.d/(\S+)/hosts\.toml\n", example):
            registry = hosts_path[1]
            (directory / registry).mkdir(parents=True)
            (directory / registry / "hosts.toml").write_text(example)
            assert not read_hosts_config(str(directory), registry, Credentials()).unknown_keys
        else:
            directory.mkdir()
            (directory / "config.toml").write_text(example)
            load_config(directory / "config.toml", {})


@for_each_page
def test_qualified_keys_exist(page):
    tables = {table.header.strip("[]"): table.keys for table in schema.list_tables()}
    known_keys = {f"{name}.{key.name}" for name, keys in tables.items() for key in keys}
    known_keys |= {*tables, *(name.removesuffix(".NAME") for name in tables)}
    sections = "|".join({name.partition(".")[0] for name in tables if name})
    pattern = re.compile(rf"((?:{sections})\.[\w.]+)( = .*)?")
    keys = {match[1] for match in map(pattern.fullmatch, list_code_spans(page)) if match}
    assert keys - known_keys == set()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "migrating"], ids=lambda page: page.name
)
def test_unqualified_keys_and_fields_occur_in_the_source(page):
    """The migration guide is exempt, because it names the keys of other runtimes."""
    matches = map(re.compile(r"([a-z]+(?:_[a-z]+)+)( = .*)?").fullmatch, list_code_spans(page))
    names = {match[1] for match in matches if match} - EXTERNAL_NAMES
    # The source builds a metric's name from its parts.
    stems = {METRIC_AFFIX_PATTERN.sub("", name) for name in names}
    assert {stem for stem in stems if stem not in read_source()} == set()


@for_each_page
def test_repository_paths_and_make_targets_exist(page):
    text = "\n".join(list_shell_snippets(page))
    directories = r"(?:\.ci|benchmarks|conformance|cri_shim|packaging|protos|scripts|testing|tests)"
    paths = re.findall(rf"(?<![\w/]){directories}/[\w./-]*", text)
    modules = re.findall(rf"python -m ({directories}[\w.]*)", text)
    paths += [module.replace(".", "/") for module in modules]
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / f"{path}.py").exists()
    ] == []
    targets = re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make (\w+)", text, re.MULTILINE)) <= set(targets)


@pytest.mark.parametrize(
    "term",
    [
        "air-gap",
        "CrashLoopBackOff",
        "directory",
        "entering a pod",
        "full disk",
        "GPUs",
        "ImagePullBackOff",
        "imagePullSecrets",
        "mirrors",
        "private registry",
        "x509",
    ],
)
def test_common_search_term_has_a_heading(term):
    assert any(term.lower() in text.lower() for page in PAGES for text in list_headings(page))

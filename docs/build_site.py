"""Builds the manual as a site, with Zensical: `python docs/build_site.py FOLDER`.

The pages link to files outside docs/, which a site lacks. So they are copied, together with a page
for each such file, and those links are pointed at the copies. The menu is that of index.md.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
RENAMED = {
    "README.md": "overview.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "licence.md",
}
LINK = re.compile(r"(?<=\]\()(?:\.\./|docs/)?([\w./-]+)(?=[#)])")

CONFIGURATION = {
    "site_name": "samestep",
    "use_directory_urls": False,
    "extra_css": ["site.css"],
    "theme": {
        "font": False,  # The default fonts are fetched from another host.
        "features": ["content.code.copy", "navigation.sections", "search.highlight"],
        "palette": [
            {"media": "(prefers-color-scheme: light)", "scheme": "default"},
            {"media": "(prefers-color-scheme: dark)", "scheme": "slate"},
        ],
    },
    # Only what a repository's viewer renders too.
    "markdown_extensions": [
        "pymdownx.highlight",
        "pymdownx.superfences",
        {"toc": {"permalink": "#"}},
    ],
}


def build(root: Path, out: Path) -> int:
    """Writes the site of the clone at `root` into `out`. Returns 0, unless a link is broken."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        shutil.copytree(root / "docs" / "images", folder / "docs" / "images")
        shutil.copy(root / "docs" / "site.css", folder / "docs")
        (folder / "docs" / "examples").mkdir()
        texts = pages(root)
        for name, text in texts.items():
            (folder / "docs" / name).write_text(text, "utf-8")
        configuration = CONFIGURATION | {"nav": menu(texts["index.md"])}
        (folder / "mkdocs.yml").write_text(json.dumps(configuration), "utf-8")
        done = subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=folder)
        if done.returncode == 0:
            shutil.copytree(folder / "site", out, dirs_exist_ok=True)
        return done.returncode


def pages(root: Path) -> dict[str, str]:
    """The Markdown of the site, by file name."""
    texts = {
        page_of(path.name): adapted(path.read_text("utf-8"))
        for path in [*(root / "docs").glob("*.md"), *map(root.joinpath, RENAMED)]
    }
    texts["licence.md"] = f"# Licence\n\n{texts['licence.md']}"
    for path in (root / "examples").glob("*.py"):
        name = f"examples/{path.name}"
        texts[page_of(name)] = f"# {name}\n\n````python\n{path.read_text('utf-8')}````\n"
    return texts


def adapted(text: str) -> str:
    """With the site's links, and without two escapes that Python-Markdown would show."""
    text = re.sub(r"`[^`\n]+`", lambda code: code[0].replace("\\|", "|"), text)
    return LINK.sub(lambda link: page_of(link[1]), text.replace("\\<", "&lt;"))


def page_of(file: str) -> str:
    return RENAMED.get(file) or re.sub(r"^(examples/\w+)\.py$", r"\1.md", file)


def menu(index: str) -> list[dict[str, object]]:
    """A section for each heading, with the link that begins each row of its table."""
    sections: list[dict[str, object]] = [{"The manual": "index.md"}]
    for section in index.split("\n## ")[1:]:
        rows = re.findall(r"^\| \[(.+?)\]\((.+?)\)", section, re.MULTILINE)
        sections.append({section.partition("\n")[0]: [{title: page} for title, page in rows]})
    return sections


if __name__ == "__main__":
    sys.exit(build(ROOT, Path(sys.argv[1])))

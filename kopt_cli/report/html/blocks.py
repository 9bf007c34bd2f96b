"""The page's time by block."""

from kopt.bundle.schema import Bundle
from kopt_cli import blocks as words
from kopt_cli.report.html.markup import Html, table, tag

_MOST_OPEN = 3


def blocks(bundle: Bundle) -> list[Html]:
    found, cards = bundle.build.blocks, []
    regions = words.decided(bundle.build)
    for i, (block, title) in enumerate(zip(found, words.titles(found), strict=True)):
        rows = table((*words.HEADER, "outcome"), words.rows(block, regions), [2, 3, 4])
        cards.append(
            tag("article", tag("details", tag("summary", title), rows, **{"open": ""} if i < _MOST_OPEN else {}))
        )
    text = "torch.compile's time in kernels, with the most time above its floor first."
    return [tag("p.dim", " ".join([text, *words.legend(found)])), *cards] if cards else []

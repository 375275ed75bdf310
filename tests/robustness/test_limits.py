import re
from pathlib import Path

from rankwatch import limits

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"


def test_the_page_gives_each_limit_with_its_value():
    rows = re.findall(r"\(`(MAX_\w+)`\) \| ([\d,]+) \|", PAGE.read_text(encoding="utf-8"))
    documented = {name: int(value.replace(",", "")) for name, value in rows}
    assert documented == {name: value for name, value in vars(limits).items() if name.isupper()}

"""Draws the first table of docs/performance.md as docs/performance.svg.

python benchmarks/chart.py
"""

import math
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, DECADE, ROW, TOP = 110, 250, 24, 40


def main() -> None:
    table = (DOCS / "performance.md").read_text()
    rows = re.findall(r"^\| `(\w+)`:.*\| ([\d.]+) times \|$", table, re.MULTILINE)
    bottom = TOP + ROW * len(rows)
    title = "Times as fast as the best of Dask, Ray and Frisky (log scale)"
    parts = [f'<text x="10" y="22" font-weight="bold">{title}</text>']
    for tick in 1, 2, 5, 10, 20, 50:
        x = LEFT + DECADE * math.log10(tick)
        parts.append(f'<path d="M{x:.0f} {TOP}V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x:.0f}" y="{bottom + 16}" text-anchor="middle">{tick}</text>')
    for number, (name, ratio) in enumerate(rows):
        y, width = TOP + ROW * number, DECADE * math.log10(float(ratio))
        parts.append(f'<text x="{LEFT - 8}" y="{y + 16}" text-anchor="end">{name}</text>')
        parts.append(f'<path d="M{LEFT} {y + 12}h{width:.0f}" stroke="#2b6cb0" stroke-width="16"/>')
        parts.append(f'<text x="{LEFT + max(width, 0) + 6:.0f}" y="{y + 16}">{ratio}</text>')
    (DOCS / "performance.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{bottom + 26}" font-size="13"'
        ' font-family="sans-serif">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


if __name__ == "__main__":
    main()

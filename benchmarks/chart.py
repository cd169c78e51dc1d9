"""The README's chart: one bar for each contender."""

import statistics
from html import escape

from .timing import ratios_to

WIDTH, LABELS, LONGEST, ROW, TOP = 760, 264, 390, 28, 62


def chart(title: str, subtitle: str, seconds: dict[str, list[float]]) -> str:
    """As SVG. The bars of what is not a whole step are hollow."""
    ratios = ratios_to("halfstep", seconds)
    height = TOP + ROW * len(seconds) + 30
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#24292f">',
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#fff"/>',
        f'<text x="16" y="26" font-size="16" font-weight="600">{escape(title)}</text>',
        f'<text x="16" y="45" font-size="11" fill="#57606a">{escape(subtitle)}</text>',
    ]
    for index, name in enumerate(sorted(ratios, key=ratios.__getitem__)):
        y, length = TOP + ROW * index, LONGEST * ratios[name] / max(ratios.values())
        whole = "bare" not in name and "stream" not in name
        colour = "#0d9488" if name == "halfstep" else "#8c959f"
        figure = f"{ratios[name]:.2f}x"
        if name == "halfstep":
            figure += f" ({1e3 * statistics.median(seconds[name]):.3g} ms)"
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="19" rx="3" '
            f'stroke="{colour}" fill="{colour if whole else "none"}"/>',
            f'<text x="{LABELS + length + 6:.1f}" y="{y + 14}">{figure}</text>',
        ]
    note = "Shorter is better. Hollow bars do less: no norm, no clipping, no 16-bit weights."
    parts.append(f'<text x="16" y="{height - 12}" font-size="11" fill="#57606a">{note}</text>')
    return "\n".join([*parts, "</svg>\n"])

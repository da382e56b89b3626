"""Two faults of NVIDIA's OpenCL compiler, worked around."""

import re

FILLER = "spoc_filler"
_NO_PARAMETERS = re.compile(r"(\b(?:__)?kernel\b[^;{}]*?\bvoid\s+\w+\s*\()[ \t]*(?:void)?[ \t]*\)")
_LINE_DIRECTIVE = re.compile(r'#line (\d+) "(.*)"')


def give_every_kernel_a_parameter(source: str) -> str:
    """Asked for parameter types, it writes invalid PTX for a kernel that has none."""
    return _NO_PARAMETERS.sub(rf"\1int {FILLER})", source)


def apply_line_directives(log: str, source: str) -> str:
    """It ignores #line, and counts from the top of the whole text."""
    lines = source.split("\n")

    def place(match: re.Match[str]) -> str:
        line = int(match[1])
        for above in range(min(line - 1, len(lines)), 0, -1):
            if directive := _LINE_DIRECTIVE.fullmatch(lines[above - 1]):
                return f"{directive[2]}:{int(directive[1]) + line - above - 1}:"
        return match[0]

    return re.sub(r"<kernel>:(\d+):", place, log)

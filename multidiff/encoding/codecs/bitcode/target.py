"""Reads the target of a bitcode file."""

import re

from multidiff.core.codecs.bitcode import items as layout
from multidiff.encoding.codecs.bitcode.parsing import read_items
from multidiff.encoding.scan import bitcode
from multidiff.runtime.limits import MIB

# The attributes and the triple precede the bulk of a module, so parsing a prefix is enough.
_PREFIX_SIZES = (MIB // 16, 16 * MIB)
_TARGET_CPU = re.compile(r"\x04target-cpu\0([ -~]+)\0")


def read_target(data: memoryview) -> tuple[str, str | None]:
    """Return the first module's triple (empty if it has none) and its `target-cpu` attribute."""
    processor = None
    for module in bitcode.find_modules(data)[:1]:
        for prefix_size in _PREFIX_SIZES:
            items = read_items(data[module.start : module.start + min(module.size, prefix_size)]).items
            block_stack, item_offset = [layout.TOP_LEVEL], 0
            while item_offset < len(items):
                abbreviation_id, code, operand_count = items[item_offset : item_offset + layout.OPERANDS].tolist()
                operands = items[item_offset + layout.OPERANDS :][:operand_count]
                item_offset += layout.OPERANDS + operand_count
                is_triple = block_stack[-1] == layout.MODULE and code == layout.TRIPLE
                if abbreviation_id in (layout.ENTER_BLOCK, layout.END_BLOCK):
                    block_stack = [*block_stack, code] if abbreviation_id == layout.ENTER_BLOCK else block_stack[:-1]
                elif abbreviation_id >= layout.UNABBREVIATED and (
                    is_triple or block_stack[-1] == layout.ATTRIBUTE_GROUPS
                ):
                    text = (operands & 0x7F).astype("u1").tobytes().decode()
                    if is_triple:
                        return text if text.isprintable() else "", processor
                    if not processor and (match := _TARGET_CPU.search(text)):
                        processor = match[1]
    return "", processor

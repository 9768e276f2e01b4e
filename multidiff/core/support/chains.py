"""Singly linked lists of structs that have a field `next`."""

from typing import Any

from multidiff.core.language import inlined
from multidiff.core.language.primitives import address_of


@inlined
def remove_node(first: Any, node: Any) -> Any:
    """Unlink `node` if it is in the list that starts with `first`, and return the list's new first node."""
    if address_of(first) == address_of(node):
        return node.next
    previous = first
    while previous:
        if address_of(previous.next) == address_of(node):
            previous.next = node.next
        previous = previous.next
    return first

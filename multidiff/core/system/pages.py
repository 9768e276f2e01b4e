"""Maps whole pages directly from the kernel. A returned span is page-aligned, or empty after a failure.

`map_anonymous` and `set_protection` are Linux-only.
"""

# mypy: disable-error-code="empty-body"

from multidiff.core.language import I32, I64, U8, Bytes, external, helper
from multidiff.core.language.primitives import address_of, copy, is_windows, local_span, span_at, store
from multidiff.core.system import libc
from multidiff.core.system.win32 import pages as win32

READABLE, WRITABLE, EXECUTABLE = 1, 2, 4
_MAP_NORESERVE = 0x4000
_MREMAP_TO_FIXED = 3
_MADV_DONTNEED, _MADV_NOHUGEPAGE = 4, 15


@external("mprotect")
def _mprotect(address: int, size: int, protection: I32) -> I32: ...


@external("mremap")
def _mremap(address: int, size: int, new_size: int, flags: I32, new_address: int) -> int: ...


@helper
def get_page_size() -> int:
    return win32.PAGE_SIZE if is_windows() else libc.getauxval(libc.AT_PAGESZ)


@helper
def round_up_to_pages(size: int) -> int:
    return (size + get_page_size() - 1) & -get_page_size()


@helper
def _make_span(address: int, size: int) -> Bytes:
    return span_at(U8, 0, 0) if address in (0, libc.MAP_FAILED) else span_at(U8, address, size)


@helper
def map_anonymous(size: int, protection: int) -> Bytes:
    flags = libc.MAP_PRIVATE | libc.MAP_ANONYMOUS | _MAP_NORESERVE
    return _make_span(libc.mmap(0, size, protection, flags, -1, 0), size)


@helper
def allocate_pages(size: int) -> Bytes:
    if is_windows():
        return _make_span(win32.allocate_pages(size), size)
    return map_anonymous(size, READABLE | WRITABLE)


@helper
def map_file(file: int, size: int) -> Bytes:
    """Map `size` bytes of `file` read-only. The mapping stays valid after the file is closed or unlinked."""
    if is_windows():
        return _make_span(win32.map_file(file, size), size)
    return _make_span(libc.mmap(0, size, READABLE, libc.MAP_PRIVATE, file, 0), size)


@helper
def unmap_pages(memory: Bytes) -> None:
    if memory and is_windows():
        win32.unmap_pages(memory)
    elif memory:
        libc.munmap(address_of(memory), len(memory))


@helper
def shrink_mapping(memory: Bytes, size: int) -> Bytes:
    """Unmap the pages of `memory` after its first `size` bytes, and return those bytes."""
    if round_up_to_pages(size) < len(memory):
        unmap_pages(memory[round_up_to_pages(size) :])
    return memory[:size]


@helper
def move_pages(memory: Bytes, address: int) -> Bytes:
    """Atomically remap `memory` over the pages at `address`. On failure, as always on Windows, it is unchanged."""
    size = round_up_to_pages(len(memory))
    new_address = 0 if is_windows() else _mremap(address_of(memory), size, size, _MREMAP_TO_FIXED, address)
    return _make_span(new_address, len(memory))


@helper
def detach_page(address: int) -> bool:
    """Replace the page at `address` with an anonymous copy. Windows cannot do this, so there it does nothing."""
    if is_windows():
        return True
    page = allocate_pages(get_page_size())
    copy(span_at(U8, address, len(page)), page)
    if page and move_pages(page, address):
        return True
    unmap_pages(page)
    return False


@helper
def set_protection(address: int, size: int, protection: int) -> bool:
    start = address & -get_page_size()
    return not _mprotect(start, address + size - start, protection)


@helper
def replace_code(address: int, code: Bytes) -> bool:
    """Write `code` at `address` by replacing the pages there with modified copies, and return whether that succeeded.

    Unlike a write in place, this is atomic for other threads, needs no page that is both writable and executable, and
    makes the kernel synchronize the instruction cache.
    """
    start = address & -get_page_size()
    replacement = allocate_pages(round_up_to_pages(address + len(code)) - start)
    if not replacement:
        return False
    copy(span_at(U8, start, len(replacement)), replacement)
    copy(code, replacement[address - start :])
    if set_protection(address_of(replacement), len(replacement), READABLE | EXECUTABLE) and move_pages(
        replacement, start
    ):
        return True
    unmap_pages(replacement)
    return False


@helper
def write_word(address: int, word: int, protection: int) -> bool:
    """Store `word` in a page that was mapped with `protection`. Only Windows accepts 0, and looks the protection up."""
    if is_windows():
        return win32.write_protected_word(address, word)
    # A tool that has made a page writable expects it to stay so.
    is_read_only = not protection & WRITABLE and not libc.is_writable(address)
    if is_read_only and protection & EXECUTABLE:
        word_bytes = local_span(U8, 8)
        store(I64, word_bytes, 0, word)
        return replace_code(address, word_bytes)
    if not protection or (is_read_only and not set_protection(address, 8, protection | WRITABLE)):
        return False
    span_at(I64, address, 1)[0] = word
    if is_read_only:
        set_protection(address, 8, protection)
    return True


@helper
def discard_pages(memory: Bytes) -> None:
    """Release the pages that are entirely within `memory`. Their contents are lost."""
    start, end = round_up_to_pages(address_of(memory)), (address_of(memory) + len(memory)) & -get_page_size()
    if start < end and is_windows():
        win32.discard_pages(start, end - start)
    elif start < end:
        libc.madvise(start, end - start, _MADV_DONTNEED)


@helper
def advise_page_size(memory: Bytes, is_huge: bool) -> None:
    """Enable or disable huge pages for all of `memory`.

    Advice on a subrange would split the mapping, and Linux before 6.17 cannot remap a range that spans several.
    """
    if not is_windows():
        libc.madvise(address_of(memory), len(memory), libc.MADV_HUGEPAGE if is_huge else _MADV_NOHUGEPAGE)

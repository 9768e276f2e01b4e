"""The edits of ELF and PE files that only packing makes. `runtime/hosts` has those that reading needs too."""

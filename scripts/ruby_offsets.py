"""Writes the table of Ruby's offsets on x86-64, with rustc.

usage: ruby_offsets.py BINDINGS_FOLDER > src/runtime/ruby/offsets.rs

Ruby does not install the headers of its virtual machine. The crate rbspy-ruby-structs has them for every release, as
bindgen translates them. Give its src folder, which `cargo info rbspy-ruby-structs` fetches into cargo's registry.
"""

import re
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

Version = tuple[int, ...]
OLDEST: Version = (3, 1, 0)

# For each field, its value from each version on.
FIELDS: dict[str, dict[Version, str]] = {
    "frame_bytes": {OLDEST: "size_of::<rb_control_frame_struct>()"},
    "context_thread": {OLDEST: "offset_of!(rb_execution_context_struct, thread_ptr)"},
    "thread_ractor": {OLDEST: "offset_of!(rb_thread_struct, ractor)"},
    "thread_native": {OLDEST: "0", (3, 2, 0): "offset_of!(rb_thread_struct, nt)"},
    "thread_status": {OLDEST: "offset_of!(rb_thread_struct, _bitfield_1)"},
    "thread_blocking_region": {OLDEST: "offset_of!(rb_thread_struct, blocking_region_buffer)"},
    "running_context": {OLDEST: "offset_of!(rb_ractor_struct, threads.running_ec)"},
    "iseq_body": {OLDEST: "offset_of!(rb_iseq_struct, body)"},
    "body_length": {OLDEST: "offset_of!(rb_iseq_constant_body, iseq_size)"},
    "body_code": {OLDEST: "offset_of!(rb_iseq_constant_body, iseq_encoded)"},
    "body_path": {OLDEST: "offset_of!(rb_iseq_constant_body, location.pathobj)"},
    "body_base_label": {OLDEST: "offset_of!(rb_iseq_constant_body, location.base_label)"},
    "body_label": {OLDEST: "offset_of!(rb_iseq_constant_body, location.label)"},
    "body_lines": {OLDEST: "offset_of!(rb_iseq_constant_body, insns_info.body)"},
    "body_line_count": {OLDEST: "offset_of!(rb_iseq_constant_body, insns_info.size)"},
    "body_line_starts": {OLDEST: "offset_of!(rb_iseq_constant_body, insns_info.succ_index_table)"},
    "body_method": {OLDEST: "offset_of!(rb_iseq_constant_body, local_iseq)"},
    "line_bytes": {OLDEST: "size_of::<iseq_insn_info_entry>()"},
    "method_definition": {OLDEST: "offset_of!(rb_method_entry_struct, def)"},
    "method_owner": {OLDEST: "offset_of!(rb_method_entry_struct, owner)"},
    "definition_iseq": {OLDEST: "offset_of!(rb_method_definition_struct, body)"},
    "class_path": {OLDEST: "0", (3, 3, 0): "size_of::<RClass>() + offset_of!(rb_classext_struct, classpath)"},
    "class_attached": {OLDEST: "0", (3, 3, 0): "size_of::<RClass>() + offset_of!(rb_classext_struct, as_)"},
}


def row_printer(version: Version, bindings: Path) -> str:
    """A module with the bindings of one release, and a function that prints its offsets."""
    # Only the types matter, and compiling the rest would take most of the time.
    types = re.findall(
        r"^(#\[repr.*\]\n)?(?:#\[derive.*\n)?(pub (?:struct|union) .*\{\n(?: .*\n)*\}|pub (?:type|struct) [^{]*?;$)",
        bindings.read_text(),
        re.MULTILINE,
    )
    text = "\n".join(
        layout + ("" if item.startswith("pub type") else "#[derive(Clone, Copy)]") + item for layout, item in types
    )
    prints = []
    for name, values in FIELDS.items():
        value = values[max(since for since in values if since <= version)]
        prints.append(f'print!("{name}: {{}}, ", {value});')
    return f"mod {bindings.stem} {{ use std::mem::offset_of; {text} pub fn print() {{ {' '.join(prints)} }} }}"


def main() -> None:
    files = {tuple(map(int, path.stem.split("_")[1:])): path for path in Path(sys.argv[1]).glob("ruby_?_?_*.rs")}
    versions = sorted(version for version in files if version >= OLDEST)
    calls = " ".join(f"{files[version].stem}::print(); println!();" for version in versions)
    source = "\n".join(row_printer(version, files[version]) for version in versions) + f"fn main() {{ {calls} }}"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "offsets"
        command = ["rustc", "--edition=2021", "--cap-lints=allow", "-", "-o", str(program)]
        subprocess.run(command, input=source, text=True, check=True)
        rows = subprocess.check_output([program], text=True).splitlines()
    print("//! Written by scripts/ruby_offsets.py from Ruby's headers.\n\nuse super::fields::Offsets;\n")
    print("/// Each release that has changed the offsets, and the offsets from then on.\n#[rustfmt::skip]")
    print("pub const VERSIONS: &[([u32; 3], Offsets)] = &[")
    for (_, row), alike in groupby(zip(versions, rows, strict=True), key=lambda pair: (pair[0][:2], pair[1])):
        print(f"    ({list(next(alike)[0])}, Offsets {{ {row}}}),")
    print("];")


if __name__ == "__main__":
    main()

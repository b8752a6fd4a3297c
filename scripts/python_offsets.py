"""Writes the table of CPython's offsets from its headers, with a C compiler for x86-64.

usage: python_offsets.py INCLUDE_FOLDER... > src/runtime/python/offsets.rs

Give one folder for each minor version, such as /usr/include/python3.11.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

PRELUDE = """
#define Py_BUILD_CORE 1
#include <Python.h>
#include <stddef.h>
#include <stdio.h>
#include <frameobject.h>
#include <internal/pycore_interp.h>
#include <internal/pycore_runtime.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe_structs.h>
#elif PY_MINOR_VERSION >= 11
#include <internal/pycore_frame.h>
#endif
#if PY_MINOR_VERSION >= 11
#include <internal/pycore_dict.h>
typedef _PyInterpreterFrame Frame;
#else
typedef PyFrameObject Frame;
#endif
#define FIXED(name, value) printf("%s: Fixed(%zu), ", name, (size_t)(value));
#define PUBLISHED(name, field) printf("%s: Published(%zu), ", name, offsetof(_Py_DebugOffsets, field));
#define AT offsetof
"""

# For each field, its value from each minor version on. A value that begins with a dot is in _Py_DebugOffsets.
FIELDS: dict[str, dict[int, str]] = {
    "first_interpreter": {9: "AT(_PyRuntimeState, interpreters.head)", 13: ".runtime_state.interpreters_head"},
    "next_interpreter": {9: "AT(PyInterpreterState, next)", 13: ".interpreter_state.next"},
    "first_thread": {
        9: "AT(PyInterpreterState, tstate_head)",
        11: "AT(PyInterpreterState, threads.head)",
        13: ".interpreter_state.threads_head",
    },
    "gil": {
        9: "AT(_PyRuntimeState, ceval.gil)",
        12: "AT(PyInterpreterState, ceval.gil)",
        13: ".interpreter_state.ceval_gil",
    },
    "gil_holder": {9: "AT(struct _gil_runtime_state, last_holder)"},
    "gil_bytes": {9: "sizeof(struct _gil_runtime_state)"},
    "next_thread": {9: "AT(PyThreadState, next)", 13: ".thread_state.next"},
    "thread_interpreter": {9: "AT(PyThreadState, interp)", 13: ".thread_state.interp"},
    "current_frame": {
        9: "AT(PyThreadState, frame)",
        11: "AT(PyThreadState, cframe)",
        13: ".thread_state.current_frame",
    },
    "c_frame_current": {9: "0", 11: "AT(_PyCFrame, current_frame)", 13: "0"},
    "frame_previous": {9: "AT(Frame, f_back)", 11: "AT(Frame, previous)", 13: ".interpreter_frame.previous"},
    "frame_code": {9: "AT(Frame, f_code)", 13: ".interpreter_frame.executable"},
    "frame_instruction": {9: "AT(Frame, f_lasti)", 11: "AT(Frame, prev_instr)", 13: ".interpreter_frame.instr_ptr"},
    "frame_owner": {9: "0", 11: "AT(Frame, is_entry)", 12: "AT(Frame, owner)", 13: ".interpreter_frame.owner"},
    "first_shim_owner": {9: "0", 12: "FRAME_OWNED_BY_CSTACK", 14: "FRAME_OWNED_BY_INTERPRETER"},
    "frame_locals": {9: "AT(Frame, f_localsplus)", 11: "AT(Frame, localsplus)", 13: ".interpreter_frame.localsplus"},
    "code_file": {9: "AT(PyCodeObject, co_filename)", 13: ".code_object.filename"},
    "code_name": {9: "AT(PyCodeObject, co_name)", 11: "AT(PyCodeObject, co_qualname)", 13: ".code_object.qualname"},
    "code_lines": {
        9: "AT(PyCodeObject, co_lnotab)",
        10: "AT(PyCodeObject, co_linetable)",
        13: ".code_object.linetable",
    },
    "code_first_line": {9: "AT(PyCodeObject, co_firstlineno)", 13: ".code_object.firstlineno"},
    "code_flags": {9: "AT(PyCodeObject, co_flags)"},
    "code_stack_words": {9: "AT(PyCodeObject, co_stacksize)"},
    "code_local_words": {9: "AT(PyCodeObject, co_nlocals)", 11: "AT(PyCodeObject, co_nlocalsplus)"},
    "code_bytecode": {
        9: "AT(PyCodeObject, co_code)",
        11: "AT(PyCodeObject, co_code_adaptive)",
        13: ".code_object.co_code_adaptive",
    },
    "bytes_data": {9: "AT(PyBytesObject, ob_sval)", 13: ".bytes_object.ob_sval"},
    "string_state": {9: "AT(PyASCIIObject, state)", 13: ".unicode_object.state"},
    "ascii_data": {9: "sizeof(PyASCIIObject)", 13: ".unicode_object.asciiobject_size"},
    "wide_data": {9: "sizeof(PyCompactUnicodeObject)"},
    "type_dict_offset": {9: "AT(PyTypeObject, tp_dictoffset)"},
    "type_shared_keys": {9: "AT(PyHeapTypeObject, ht_cached_keys)"},
    "dict_keys": {9: "AT(PyDictObject, ma_keys)", 13: ".dict_object.ma_keys"},
    "dict_values": {9: "AT(PyDictObject, ma_values)", 13: ".dict_object.ma_values"},
    "values_data": {9: "0", 11: "AT(PyDictValues, values)"},
}


def table_row(include: Path) -> str:
    """Compiles and runs a program that prints the offsets of one version."""
    lines = [PRELUDE, 'int main(void) { printf("(%d, Offsets { ", PY_MINOR_VERSION);']
    for name, values in FIELDS.items():
        for index, (minor, value) in enumerate(sorted(values.items(), reverse=True)):
            lines.append(f"#{'elif' if index else 'if'} PY_MINOR_VERSION >= {minor}")
            lines.append(f'PUBLISHED("{name}", {value[1:]})' if value[0] == "." else f'FIXED("{name}", {value})')
        lines.append("#endif")
    lines.append('printf("}),"); }')
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "offsets"
        command = ["cc", "-x", "c", "-", f"-I{include}", f"-I{include}/internal", "-o", str(program)]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        return subprocess.check_output([program], text=True)


def main() -> None:
    rows = [table_row(Path(folder)) for folder in sys.argv[1:]]
    print("//! Written by scripts/python_offsets.py from CPython's headers.\n")
    print("use super::fields::Offset::{Fixed, Published};\nuse super::fields::{Offset, Offsets};\n")
    print("/// Each minor version, and its offsets.\n#[rustfmt::skip]")
    print(f"pub const VERSIONS: [(u8, Offsets<Offset>); {len(rows)}] = [")
    for row in rows:
        print(f"    {row}")
    print("];")


if __name__ == "__main__":
    main()

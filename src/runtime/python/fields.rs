//! The fields of CPython's structures that are read.

#[derive(Clone, Copy)]
pub enum Offset {
    Fixed(u64),
    /// The process has it at this place in its `_Py_DebugOffsets`.
    Published(u64),
}

macro_rules! offsets {
    ($($field:ident),*) => {
        /// `scripts/python_offsets.py` says what each is.
        #[derive(Clone, Copy)]
        pub struct Offsets<T = u64> {
            $(pub $field: T),*
        }

        impl Offsets<Offset> {
            pub fn resolve(self, value: impl Fn(Offset) -> Option<u64>) -> Option<Offsets> {
                Some(Offsets { $($field: value(self.$field)?),* })
            }
        }
    };
}

#[rustfmt::skip]
offsets!(
    first_interpreter, next_interpreter, first_thread, gil, gil_holder, gil_bytes, next_thread, thread_interpreter,
    current_frame, c_frame_current, frame_previous, frame_code, frame_instruction, frame_owner, first_shim_owner,
    frame_locals, code_file, code_name, code_lines, code_first_line, code_flags, code_stack_words, code_local_words,
    code_bytecode, bytes_data, string_state, ascii_data, wide_data, type_dict_offset, type_shared_keys,
    dict_keys, dict_values, values_data
);

//! The fields of Ruby's structures that are read.

/// `scripts/ruby_offsets.py` says what each is.
#[derive(Clone, Copy)]
pub struct Offsets {
    pub frame_bytes: u64,
    pub context_thread: u64,
    pub thread_ractor: u64,
    pub thread_native: u64,
    pub thread_status: u64,
    pub thread_blocking_region: u64,
    pub running_context: u64,
    pub iseq_body: u64,
    pub body_length: u64,
    pub body_code: u64,
    pub body_path: u64,
    pub body_base_label: u64,
    pub body_label: u64,
    pub body_lines: u64,
    pub body_line_count: u64,
    pub body_line_starts: u64,
    pub body_method: u64,
    pub line_bytes: u64,
    pub method_definition: u64,
    pub method_owner: u64,
    pub definition_iseq: u64,
    pub class_path: u64,
    pub class_attached: u64,
}

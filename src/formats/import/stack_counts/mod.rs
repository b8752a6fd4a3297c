//! The counts of stacks that eBPF tools print. A stack has a line for each frame, and the innermost comes first.

pub mod bcc;
pub mod bpftrace;

use anyhow::{Result, ensure};

use super::events::Import;
use super::{limits, names};
use crate::model::{Function, Origin, StackKey};

const MAX_STACK_BYTES: usize = 16 << 20;
const LAST_STACK_CUT: &str = "the last stack has no count, and was left out; the file may be cut short";

fn is_address(word: &str) -> bool {
    let digits = word.strip_prefix("0x").unwrap_or(word);
    let is_long = digits.len() >= 6 || digits.len() < word.len();
    is_long && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) && word.contains(char::is_numeric)
}

/// The function in a line such as `main+30`, `7f2a10 read+0x14 (/lib/libc.so.6)` or `main+30@shop.c:12`.
fn function_in(line: &str) -> Function {
    let mut text = line.strip_prefix("[inlined] ").unwrap_or(line);
    let mut module = None;
    if let Some((name, path)) = text.strip_suffix(')').and_then(|text| text.rsplit_once(" ("))
        && path.starts_with(['/', '['])
    {
        text = name;
        module = Some(names::module(path));
    }
    // A line with a module always begins with an address, however short.
    if let Some((first, rest)) = text.split_once([' ', '\t'])
        && (is_address(first) || module.is_some() && u64::from_str_radix(first, 16).is_ok())
    {
        text = rest.trim_start();
    }
    if let Some((name, source)) = text.rsplit_once('@')
        && source.rsplit_once(':').is_some_and(|(_, line)| line.parse::<u32>().is_ok())
    {
        text = name;
    }
    if let Some((name, offset)) = text.rsplit_once('+')
        && (offset.parse::<u64>().is_ok() || offset.starts_with("0x"))
    {
        text = name;
    }
    if is_address(text) {
        // The addresses still tell one stack from another.
        return names::function(&format!("[unknown+0x{}]", text.trim_start_matches("0x")), None);
    }
    names::function(text, module.as_ref())
}

/// The frames of one stack as they are read.
#[derive(Default)]
struct PrintedStack {
    innermost_first: Vec<Function>,
    /// The number of frames up to the kernel's entry point. The tools do not say which frames are the kernel's.
    kernel_frames: usize,
    bytes: usize,
}

impl PrintedStack {
    fn push(&mut self, line: &str, import: &mut Import) -> Result<()> {
        let function = function_in(line);
        let is_entry = function.is_kernel_entry();
        import.count_frames_read(line.len() / 8)?;
        self.bytes += line.len();
        ensure!(
            self.bytes <= MAX_STACK_BYTES,
            "a stack takes over {} MiB; check that it is a profile",
            MAX_STACK_BYTES >> 20
        );
        self.innermost_first.push(function);
        if is_entry {
            self.kernel_frames = self.innermost_first.len();
        }
        limits::check_depth(self.innermost_first.len())
    }

    fn is_empty(&self) -> bool {
        self.innermost_first.is_empty()
    }
}

/// The stack that the `parts` make together. The innermost part comes first, unless another is the kernel's.
fn joined(mut parts: Vec<PrintedStack>, import: &mut Import) -> Result<StackKey> {
    parts.sort_by_key(|part| part.kernel_frames == 0);
    let mut frames = Vec::new();
    for part in parts {
        for (depth, mut function) in part.innermost_first.into_iter().enumerate() {
            if depth < part.kernel_frames {
                function.module = "kernel".into();
                function.origin = Origin::Kernel;
            }
            frames.push(import.named_frame(function));
        }
    }
    import.stack(frames.into_iter().rev())
}

/// The number of samples that a count stands for.
fn sample_count(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

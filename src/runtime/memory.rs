//! Reads a running process's memory. Anything in it may be stale, half written or made up.

use std::sync::Arc;

use crate::model::Pid;
use crate::process::proc;
use crate::sys::ptrace;

/// No object that a reader copies is larger.
const MAX_BLOCK_BYTES: u64 = 1 << 20;

pub trait Memory: Send + Sync {
    /// Fills all of `buffer`, or returns `None`.
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()>;

    /// Fills several buffers in their order, with as little time between them as possible.
    fn read_parts(&self, parts: &mut [(u64, &mut [u8])]) -> Option<()> {
        parts.iter_mut().try_for_each(|(address, buffer)| self.read(*address, buffer))
    }
}

struct ProcessMemory(Pid);

pub fn memory_of(pid: Pid) -> Arc<dyn Memory> {
    Arc::new(ProcessMemory(pid))
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        (proc::read_memory(self.0, address, buffer).ok()? == buffer.len()).then_some(())
    }

    fn read_parts(&self, parts: &mut [(u64, &mut [u8])]) -> Option<()> {
        let wanted: usize = parts.iter().map(|(_, buffer)| buffer.len()).sum();
        (ptrace::read_memory_parts(self.0.0, parts).ok()? == wanted).then_some(())
    }
}

/// The memory of a process that a test lays out by itself.
#[cfg(test)]
pub struct TestMemory(pub Vec<u8>);

#[cfg(test)]
impl Memory for TestMemory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        buffer.copy_from_slice(self.0.get(address as usize..)?.get(..buffer.len())?);
        Some(())
    }
}

#[cfg(test)]
impl TestMemory {
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        self.0[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn write_word(&mut self, address: u64, word: u64) {
        self.write(address, &word.to_le_bytes());
    }
}

/// The fields of a structure, whether it is in the process or has been copied.
pub trait Fields {
    fn array<const LENGTH: usize>(&self, offset: u64) -> Option<[u8; LENGTH]>;

    fn u8(&self, offset: u64) -> Option<u8> {
        self.array(offset).map(u8::from_le_bytes)
    }

    fn u16(&self, offset: u64) -> Option<u16> {
        self.array(offset).map(u16::from_le_bytes)
    }

    fn u32(&self, offset: u64) -> Option<u32> {
        self.array(offset).map(u32::from_le_bytes)
    }

    fn i32(&self, offset: u64) -> Option<i32> {
        self.array(offset).map(i32::from_le_bytes)
    }

    fn u64(&self, offset: u64) -> Option<u64> {
        self.array(offset).map(u64::from_le_bytes)
    }

    /// A pointer that is not null.
    fn pointer(&self, offset: u64) -> Option<u64> {
        self.u64(offset).filter(|&pointer| pointer != 0)
    }
}

impl Fields for [u8] {
    fn array<const LENGTH: usize>(&self, offset: u64) -> Option<[u8; LENGTH]> {
        self.get(usize::try_from(offset).ok()?..)?.first_chunk().copied()
    }
}

/// A structure in the process. Each field costs a system call.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    memory: &'a dyn Memory,
    pub address: u64,
}

impl Fields for Remote<'_> {
    fn array<const LENGTH: usize>(&self, offset: u64) -> Option<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        self.memory.read(self.address.checked_add(offset)?, &mut bytes)?;
        Some(bytes)
    }
}

impl<'a> Remote<'a> {
    /// The structure that the field at `offset` points to.
    pub fn follow(self, offset: u64) -> Option<Self> {
        Some(self.memory.at(self.pointer(offset)?))
    }

    /// Another structure in the same process.
    pub fn elsewhere(self, address: u64) -> Self {
        self.memory.at(address)
    }

    /// The structure that is embedded at `offset`.
    pub fn inner(self, offset: u64) -> Self {
        self.memory.at(self.address.wrapping_add(offset))
    }

    /// Copies `length` bytes, unless that is more than any reader needs.
    pub fn copy(self, length: u64) -> Option<Vec<u8>> {
        if length > MAX_BLOCK_BYTES {
            return None;
        }
        let mut bytes = vec![0; length as usize];
        self.memory.read(self.address, &mut bytes)?;
        Some(bytes)
    }

    pub fn copy_words(self, count: u64) -> Option<Vec<u64>> {
        let bytes = self.copy(count.checked_mul(8)?)?;
        Some(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }
}

impl dyn Memory + '_ {
    pub fn at(&self, address: u64) -> Remote<'_> {
        Remote { memory: self, address }
    }
}

/// The longest name or path that is read. A longer one is taken for garbage.
pub const MAX_NAME_BYTES: u64 = 2048;

/// Turns a name into text, unless it has characters that no name has. Freed memory nearly always does.
pub fn checked_name(bytes: &[u8]) -> Option<String> {
    let name = str::from_utf8(bytes).ok()?;
    (!name.contains(char::is_control)).then(|| name.into())
}

/// The same for text that has `width` bytes for each character or UTF-16 unit, as Java, V8 and Python store it.
pub fn checked_wide_name(bytes: &[u8], width: usize) -> Option<String> {
    let name: String = match width {
        1 => bytes.iter().copied().map(char::from).collect(),
        2 => {
            let units = bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes);
            char::decode_utf16(units).collect::<Result<_, _>>().ok()?
        }
        4 => bytes
            .as_chunks()
            .0
            .iter()
            .map(|&unit| char::from_u32(u32::from_le_bytes(unit)))
            .collect::<Option<_>>()?,
        _ => return None,
    };
    checked_name(name.as_bytes())
}

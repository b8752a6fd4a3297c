//! A thread's general registers, numbered as DWARF numbers them.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("stalltop runs on x86-64 and aarch64");

#[cfg(target_arch = "x86_64")]
impl Registers {
    pub const FP: u16 = 6;
    pub const SP: u16 = 7;
    pub const PC: u16 = 16;
    /// A function leaves these as it found them: rbx, rbp, and r12 to r15.
    pub const CALLEE_SAVED: &[u16] = &[3, 6, 12, 13, 14, 15];
}

#[cfg(target_arch = "aarch64")]
impl Registers {
    pub const FP: u16 = 29;
    pub const LR: u16 = 30;
    pub const SP: u16 = 31;
    pub const PC: u16 = 32;
    /// A function leaves these as it found them.
    pub const CALLEE_SAVED: &[u16] = &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29];
}

const COUNT: usize = Registers::PC as usize + 1;

/// Unwinding loses most registers, so each is either known or not.
#[derive(Clone, Debug, PartialEq)]
pub struct Registers {
    values: [u64; COUNT],
    known: u64,
}

impl Registers {
    /// The three that every step of unwinding finds.
    pub fn of_frame(pc: u64, sp: u64, fp: u64) -> Self {
        [(Self::PC, pc), (Self::SP, sp), (Self::FP, fp)].into_iter().collect()
    }

    pub fn get(&self, number: u16) -> Option<u64> {
        self.values.get(usize::from(number)).copied().filter(|_| self.known >> number & 1 == 1)
    }

    /// Registers that unwinding has no use for, such as vector registers, are ignored.
    pub fn set(&mut self, number: u16, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(number)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << number) | u64::from(value.is_some()) << number;
        }
    }
}

impl FromIterator<(u16, u64)> for Registers {
    fn from_iter<T: IntoIterator<Item = (u16, u64)>>(values: T) -> Self {
        let mut registers = Self { values: [0; COUNT], known: 0 };
        for (number, value) in values {
            registers.set(number, Some(value));
        }
        registers
    }
}

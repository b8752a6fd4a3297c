//! One of a binary's unwind tables: `.eh_frame` or `.debug_frame`.
//!
//! framehop applies the ordinary rules, and caches them. But it falls back to frame pointers
//! without saying so, cannot read memory in an expression and never stops one that loops. So each
//! address is classified here first, and rules with expressions are evaluated here, within bounds.

use std::ops::Range;
use std::sync::Arc;

use framehop::{ExplicitModuleSectionInfo, MayAllocateDuringUnwind, Module, Unwinder, UnwinderNative};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EndianSlice, EvaluationResult, Expression,
    FrameDescriptionEntry, LittleEndian, Register, RegisterRule, UnwindContext, UnwindExpression,
    UnwindSection, UnwindTableRow, Value,
};

use crate::model::Registers;

const MAX_EXPRESSION_STEPS: u32 = 200;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub type Context = UnwindContext<usize>;

pub struct Section {
    pub address: u64,
    pub bytes: Arc<[u8]>,
}

/// How to get from an address to its caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnwindRule {
    /// The table says that there is no caller: the thread began here.
    Root,
    /// The caller's registers are at offsets from the stack or frame pointer.
    Ordinary,
    /// Anything else: a PLT stub, a realigned stack, hand-written assembly, and all of `.debug_frame`.
    Computed,
    /// The kernel built this frame, and the "caller" is the code that a signal interrupted.
    Signal,
    /// The table does not cover the address, and nothing else is known.
    Missing,
    /// A signal frame that is recognised by its code.
    Sigreturn,
    /// The layout comes from Go's table.
    Known(FrameLayout),
    /// The layout was worked out from the instructions, so its result has to be checked.
    Derived(FrameLayout),
    /// The function may have switched stacks, but keeps a frame pointer.
    FramePointer,
}

/// An address, relative to the stack or frame pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RegisterOffset {
    pub register: u16,
    pub offset: i32,
}

/// Where a frame keeps its return address, and its caller's frame pointer unless that is unchanged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FrameLayout {
    pub returns: RegisterOffset,
    pub fp: Option<RegisterOffset>,
}

/// The addresses that one frame description entry (FDE) covers, and its offset in the table.
struct FdeRange {
    start: u64,
    length: u32,
    offset: u32,
}

pub struct Cfi {
    section: Section,
    is_debug_frame: bool,
    /// Sorted by start.
    fde_ranges: Vec<FdeRange>,
    /// This unwinder knows this binary alone, at its own addresses, so every process that maps it can share it.
    pub framehop: UnwinderNative<Arc<[u8]>, MayAllocateDuringUnwind>,
}

const VENDOR: gimli::Vendor =
    if cfg!(target_arch = "aarch64") { gimli::Vendor::AArch64 } else { gimli::Vendor::Default };

impl Section {
    fn as_eh_frame(&self) -> EhFrame<Bytes<'_>> {
        let mut table = EhFrame::new(&self.bytes, LittleEndian);
        table.set_address_size(8);
        table.set_vendor(VENDOR);
        table
    }

    fn as_debug_frame(&self) -> DebugFrame<Bytes<'_>> {
        let mut table = DebugFrame::new(&self.bytes, LittleEndian);
        table.set_address_size(8);
        table.set_vendor(VENDOR);
        table
    }

    fn bases(&self) -> BaseAddresses {
        BaseAddresses::default().set_eh_frame(self.address)
    }

    fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes.len() as u64)
    }
}

/// Lists the entries of `table`, sorted by start.
fn fde_ranges<'a, Table: UnwindSection<Bytes<'a>>>(table: &Table, bases: &BaseAddresses) -> Vec<FdeRange> {
    let mut fde_ranges = Vec::new();
    let mut entries = table.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        // Code that the linker dropped is left at address 0.
        if let CieOrFde::Fde(partial) = entry
            && let Ok(entry) = partial.parse(Table::cie_from_offset)
            && let Ok(length @ 1..) = u32::try_from(entry.len())
            && entry.initial_address() != 0
        {
            fde_ranges.push(FdeRange {
                start: entry.initial_address(),
                length,
                offset: entry.offset() as u32,
            });
        }
    }
    fde_ranges.sort_unstable_by_key(|fde_range| fde_range.start);
    fde_ranges
}

/// A function's entry, and its rules at one address.
type Row<'a> = (FrameDescriptionEntry<Bytes<'a>>, &'a UnwindTableRow<usize>);

fn row<'a, Table: UnwindSection<Bytes<'a>>>(
    table: &Table,
    bases: &BaseAddresses,
    fde_range: &FdeRange,
    address: u64,
    context: &'a mut Context,
) -> Option<Row<'a>> {
    let entry =
        table.fde_from_offset(bases, (fde_range.offset as usize).into(), Table::cie_from_offset).ok()?;
    let row = entry.unwind_info_for_address(table, bases, context, address).ok()?;
    Some((entry, row))
}

impl Cfi {
    pub fn from_eh_frame(section: Section) -> Self {
        let fde_ranges = fde_ranges(&section.as_eh_frame(), &section.bases());
        // Given .eh_frame_hdr, framehop could be led to another entry than the one classified here.
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma: Some(section.range()),
            eh_frame: Some(section.bytes.clone()),
            ..Default::default()
        };
        let mut framehop = UnwinderNative::new();
        framehop.add_module(Module::new(String::new(), 0..u64::MAX, 0, sections));
        Self { section, is_debug_frame: false, fde_ranges, framehop }
    }

    /// framehop is not given this table, since one entry of dropped code makes it give up all the others.
    pub fn from_debug_frame(bytes: Vec<u8>) -> Self {
        let section = Section { address: 0, bytes: bytes.into() };
        let fde_ranges = fde_ranges(&section.as_debug_frame(), &section.bases());
        Self { section, is_debug_frame: true, fde_ranges, framehop: UnwinderNative::new() }
    }

    fn fde_range(&self, address: u64) -> Option<&FdeRange> {
        let fde_range = self.fde_ranges
            [..self.fde_ranges.partition_point(|fde_range| fde_range.start <= address)]
            .last()?;
        (address - fde_range.start < u64::from(fde_range.length)).then_some(fde_range)
    }

    pub fn function_range(&self, address: u64) -> Option<Range<u64>> {
        self.fde_range(address)
            .map(|fde_range| fde_range.start..fde_range.start.saturating_add(fde_range.length.into()))
    }

    pub fn function_start(&self, address: u64) -> Option<u64> {
        self.fde_range(address).map(|fde_range| fde_range.start)
    }

    fn row<'a>(&'a self, address: u64, context: &'a mut Context) -> Option<Row<'a>> {
        let fde_range = self.fde_range(address)?;
        let bases = self.section.bases();
        if self.is_debug_frame {
            row(&self.section.as_debug_frame(), &bases, fde_range, address, context)
        } else {
            row(&self.section.as_eh_frame(), &bases, fde_range, address, context)
        }
    }

    pub fn rule(&self, address: u64, context: &mut Context) -> UnwindRule {
        let Some((entry, row)) = self.row(address, context) else { return UnwindRule::Missing };
        let returns = row.register(entry.cie().return_address_register());
        let plain = |rule: &Option<RegisterRule<usize>>| {
            matches!(rule, None | Some(RegisterRule::Offset(_) | RegisterRule::SameValue))
        };
        let plain_base = matches!(
            row.cfa(),
            CfaRule::RegisterAndOffset { register: Register(Registers::SP | Registers::FP), .. }
        );
        match returns {
            Some(RegisterRule::Undefined) => UnwindRule::Root,
            _ if entry.is_signal_trampoline() => UnwindRule::Signal,
            _ if self.is_debug_frame => UnwindRule::Computed,
            _ if plain_base && plain(&returns) && plain(&row.register(Register(Registers::FP))) => {
                UnwindRule::Ordinary
            }
            _ => UnwindRule::Computed,
        }
    }

    /// The registers that the function at `address` has saved, each with its offset from the caller's stack pointer.
    pub fn saved_registers(&self, address: u64, context: &mut Context) -> Vec<(u16, i64)> {
        let Some((_, row)) = self.row(address, context) else { return Vec::new() };
        let saved = row.registers().filter_map(|(register, rule)| match rule {
            RegisterRule::Offset(offset) => Some((register.0, *offset)),
            _ => None,
        });
        saved.collect()
    }

    /// Whether the stack holds nothing of the function at `address` but its return address.
    pub fn has_no_frame(&self, address: u64) -> bool {
        let offset = if cfg!(target_arch = "x86_64") { 8 } else { 0 };
        let empty = CfaRule::RegisterAndOffset { register: Register(Registers::SP), offset };
        self.row(address, &mut Context::new()).is_some_and(|(_, row)| *row.cfa() == empty)
    }

    /// Computes the caller's registers for the frame at `address`, from the table alone.
    pub fn evaluate(
        &self,
        address: u64,
        registers: &Registers,
        read: &impl Fn(u64) -> Option<u64>,
        context: &mut Context,
    ) -> Option<Registers> {
        let (entry, row) = self.row(address, context)?;
        let compute = |expression: &UnwindExpression<usize>, initial: Option<u64>| {
            let code = self.section.bytes.get(expression.offset..)?.get(..expression.length)?;
            let mut evaluation =
                Expression(Bytes::new(code, LittleEndian)).evaluation(entry.cie().encoding());
            evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
            if let Some(initial) = initial {
                evaluation.set_initial_value(initial);
            }
            let mut state = evaluation.evaluate();
            loop {
                state = match state.ok()? {
                    EvaluationResult::Complete => return evaluation.value_result()?.to_u64(u64::MAX).ok(),
                    EvaluationResult::RequiresRegister { register, .. } => {
                        evaluation.resume_with_register(Value::Generic(registers.get(register.0)?))
                    }
                    EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                        evaluation.resume_with_memory(Value::Generic(read(address)?))
                    }
                    _ => return None,
                };
            }
        };
        let cfa = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                registers.get(register.0)?.checked_add_signed(*offset)?
            }
            CfaRule::Expression(expression) => compute(expression, None)?,
        };
        let mut caller = registers.clone();
        caller.set(Registers::SP, Some(cfa));
        for (register, rule) in row.registers() {
            let value = match rule {
                RegisterRule::SameValue => continue,
                RegisterRule::Offset(offset) => cfa.checked_add_signed(*offset).and_then(read),
                RegisterRule::ValOffset(offset) => cfa.checked_add_signed(*offset),
                RegisterRule::Register(other) => registers.get(other.0),
                RegisterRule::Expression(expression) => compute(expression, Some(cfa)).and_then(read),
                RegisterRule::ValExpression(expression) => compute(expression, Some(cfa)),
                _ => None,
            };
            caller.set(register.0, value);
        }
        caller.set(Registers::PC, Some(caller.get(entry.cie().return_address_register().0)?));
        Some(caller)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A table with one function at 0x1000, whose frame address is `expression`.
    fn table(expression: &[u8]) -> Cfi {
        let record = |body: &[u8]| [&(body.len() as u32).to_le_bytes(), body].concat();
        let returns = Registers::PC as u8;
        // Version 1, no augmentation, alignments 1 and -8, and the return address at CFA - 8.
        let common = record(&[0, 0, 0, 0, 1, 0, 1, 0x78, returns, 0x80 | returns, 1]);
        let back = (common.len() as u32 + 4).to_le_bytes();
        let range = [0x1000_u64.to_le_bytes(), 0x100_u64.to_le_bytes()].concat();
        let entry = record(&[&back[..], &range, &[0x0f, expression.len() as u8], expression].concat());
        Cfi::from_eh_frame(Section { address: 0, bytes: [common, entry].concat().into() })
    }

    fn caller(cfi: &Cfi) -> Option<Registers> {
        let read =
            |address| [(0x508, 0x600), (0x5f8, 0xabc)].iter().find(|at| at.0 == address).map(|at| at.1);
        assert_eq!(cfi.rule(0x1010, &mut Context::new()), UnwindRule::Computed);
        cfi.evaluate(0x1010, &[(Registers::SP, 0x500)].into_iter().collect(), &read, &mut Context::new())
    }

    #[test]
    fn an_expression_may_read_the_stack() {
        // The word at sp + 8, which is how OpenSSL's assembly finds its caller.
        let caller = caller(&table(&[0x70 + Registers::SP as u8, 8, 0x06])).unwrap();
        assert_eq!((caller.get(Registers::SP), caller.get(Registers::PC)), (Some(0x600), Some(0xabc)));
    }

    #[test]
    fn an_expression_that_loops_is_given_up() {
        assert_eq!(caller(&table(&[0x2f, 0xfd, 0xff])), None);
    }
}

//! The numbers and strings that a JFR chunk is made of.

use std::borrow::Cow;

use crate::model::Fields;

/// The bytes that have not been read yet. A method gives `None` if they are too few, or make no sense.
#[derive(Clone, Copy)]
pub struct Stream<'a>(pub Fields<'a>);

pub enum JfrString<'a> {
    Null,
    Inline(Cow<'a, str>),
    /// The key of an entry in the constant pool of strings.
    Pooled(u64),
}

impl<'a> Stream<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Fields(bytes))
    }

    pub fn bytes_left(&self) -> usize {
        self.0.0.len()
    }

    pub fn byte(&mut self) -> Option<u8> {
        Some(self.0.bytes(1)?[0])
    }

    /// Reads seven bits from each byte, except that a ninth byte has eight.
    pub fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..56).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        Some(number | u64::from(self.byte()?) << 56)
    }

    pub fn skip_numbers(&mut self, count: usize) -> Option<()> {
        (0..count).try_for_each(|_| self.number().map(drop))
    }

    pub fn string(&mut self) -> Option<JfrString<'a>> {
        let text = match self.byte()? {
            0 => return Some(JfrString::Null),
            1 => "".into(),
            2 => return self.number().map(JfrString::Pooled),
            3 => {
                let length = self.number()?;
                String::from_utf8_lossy(self.0.bytes(length)?)
            }
            4 => {
                let length = self.number()?;
                let units: Option<Vec<_>> = (0..length).map(|_| Some(self.number()? as u16)).collect();
                String::from_utf16_lossy(&units?).into()
            }
            // Latin-1.
            5 => {
                let length = self.number()?;
                self.0.bytes(length)?.iter().copied().map(char::from).collect()
            }
            _ => return None,
        };
        Some(JfrString::Inline(text))
    }

    /// Takes the next event, and returns its type and its fields.
    pub fn event(&mut self) -> Option<(u64, Self)> {
        // The size includes its own bytes.
        let size = self.clone().number()?;
        let mut event = Self::new(self.0.bytes(size)?);
        event.number()?;
        Some((event.number()?, event))
    }
}

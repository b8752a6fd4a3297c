//! Reads Ruby's Marshal format, version 4.8, as far as a profile needs it: numbers, strings, arrays and hashes.
//! Other objects are passed over.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use crate::formats::import::{CUT_SHORT, TOO_LONG};
use crate::model::Fields;

const MAX_VALUES: usize = 24_000_000;
/// The most strings, collections and other objects that a later link could refer to.
const MAX_OBJECTS: usize = 12_000_000;
const MAX_NESTING: usize = 64;
const DAMAGED: &str = "its Marshal data is damaged; copy or record it again";

#[derive(Clone)]
pub enum Value {
    Integer(i64),
    /// A string or a symbol. The second pointer keeps every value at 16 bytes.
    Text(Rc<Rc<str>>),
    /// An array, or the keys and values of a hash in turn.
    Items(Rc<Vec<Value>>),
    Other,
}

impl Value {
    pub fn integer(&self) -> Option<i64> {
        if let Self::Integer(number) = self { Some(*number) } else { None }
    }

    pub fn unsigned(&self) -> Option<u64> {
        self.integer()?.try_into().ok()
    }

    pub fn text(&self) -> Option<Rc<str>> {
        if let Self::Text(text) = self { Some(Rc::clone(text)) } else { None }
    }

    pub fn items(&self) -> &[Self] {
        if let Self::Items(items) = self { items } else { &[] }
    }

    /// The keys and values of a hash.
    pub fn entries(&self) -> &[[Self; 2]] {
        self.items().as_chunks().0
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let is_wanted = |found: &Self| matches!(found, Self::Text(text) if ***text == *key);
        self.entries().iter().find(|[found, _]| is_wanted(found)).map(|[_, value]| value)
    }
}

struct Reader<'a> {
    rest: Fields<'a>,
    symbols: Vec<Value>,
    /// What a link gives for each object so far. Only strings and numbers are kept.
    objects: Vec<Value>,
    values_read: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.rest.bytes(length as u64).context(CUT_SHORT)
    }

    fn byte(&mut self) -> Result<u8> {
        Ok(self.take(1)?[0])
    }

    /// A small number is one byte. For the others, that byte gives the sign and the number of bytes that follow.
    fn number(&mut self) -> Result<i64> {
        let first = i64::from(self.byte()?.cast_signed());
        if first == 0 || first.abs() > 4 {
            return Ok(first - 5 * first.signum());
        }
        let mut bytes = [if first < 0 { 0xff } else { 0 }; 8];
        let length = first.unsigned_abs() as usize;
        bytes[..length].copy_from_slice(self.take(length)?);
        Ok(i64::from_le_bytes(bytes))
    }

    fn count(&mut self) -> Result<usize> {
        self.number()?.try_into().ok().context(DAMAGED)
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.count()?;
        self.take(length)
    }

    fn text(&mut self) -> Result<Value> {
        Ok(Value::Text(Rc::new(String::from_utf8_lossy(self.bytes()?).into())))
    }

    /// A number of 31 bits or more, such as the address that identifies a frame.
    fn large_number(&mut self) -> Result<Value> {
        let is_negative = self.byte()? == b'-';
        let length = 2 * self.count()?;
        let digits = self.take(length)?;
        let mut bytes = [0; 8];
        let Some(room) = bytes.get_mut(..length) else { return Ok(Value::Other) };
        room.copy_from_slice(digits);
        let magnitude = i64::from_le_bytes(bytes);
        Ok(Value::Integer(if is_negative { magnitude.wrapping_neg() } else { magnitude }))
    }

    /// Reads a count, and `each` values for each of that many entries.
    fn items(&mut self, each: usize, depth: usize) -> Result<Value> {
        let count = each * self.count()?;
        let items: Result<Vec<_>> = (0..count).map(|_| self.value(depth + 1)).collect();
        Ok(Value::Items(Rc::new(items?)))
    }

    /// Reads a value of a kind that a later link can refer to by its position.
    fn object(&mut self, kind: u8, depth: usize) -> Result<Value> {
        let position = self.objects.len();
        self.objects.push(Value::Other);
        if b"oSuUd".contains(&kind) {
            // The name of its class.
            self.value(depth + 1)?;
        }
        let value = match kind {
            b'"' => self.text()?,
            b'l' => self.large_number()?,
            b'[' => self.items(1, depth)?,
            b'{' | b'}' | b'o' | b'S' => self.items(2, depth)?,
            b'f' | b'c' | b'm' | b'M' | b'u' | b'/' => self.bytes().map(|_| Value::Other)?,
            b'U' | b'd' => self.value(depth + 1)?,
            _ => bail!(DAMAGED),
        };
        match kind {
            b'"' | b'l' => self.objects[position] = value.clone(),
            // A hash's default value, or the options of a regular expression.
            b'}' => drop(self.value(depth + 1)?),
            b'/' => drop(self.byte()?),
            _ => {}
        }
        Ok(value)
    }

    fn value(&mut self, depth: usize) -> Result<Value> {
        self.values_read += 1;
        let objects = self.objects.len() + self.symbols.len();
        ensure!(self.values_read <= MAX_VALUES && objects <= MAX_OBJECTS, TOO_LONG);
        ensure!(depth <= MAX_NESTING, DAMAGED);
        Ok(match self.byte()? {
            b'0' | b'T' | b'F' => Value::Other,
            b'i' => Value::Integer(self.number()?),
            b':' => {
                let symbol = self.text()?;
                self.symbols.push(symbol.clone());
                symbol
            }
            link @ (b';' | b'@') => {
                let position = self.count()?;
                let earlier = if link == b';' { &self.symbols } else { &self.objects };
                earlier.get(position).context(DAMAGED)?.clone()
            }
            // A value with instance variables, such as a string with its encoding.
            b'I' => {
                let value = self.value(depth + 1)?;
                self.items(2, depth)?;
                value
            }
            // The name of a subclass or of a module comes before the value.
            b'C' | b'e' => {
                self.value(depth + 1)?;
                self.value(depth + 1)?
            }
            kind => self.object(kind, depth)?,
        })
    }
}

/// Whether a file begins like a hash in this format.
pub fn matches(head: &[u8]) -> bool {
    head.starts_with(b"\x04\x08{")
}

pub fn parse(bytes: &[u8]) -> Result<Value> {
    let mut reader = Reader { rest: Fields(bytes), symbols: Vec::new(), objects: Vec::new(), values_read: 0 };
    // The version.
    reader.take(2)?;
    reader.value(0)
}

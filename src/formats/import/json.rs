//! Parses a profile in JSON, within limits on its size and on the memory that its lists take.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};
use std::marker::PhantomData;

use anyhow::{Result, anyhow, bail};
use serde::de::{self, DeserializeOwned, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::error::Category;

use super::{CUT_SHORT, TOO_LONG, UNKNOWN_FORMAT};

const MAX_BYTES: u64 = 256 << 20;
/// The memory that all lists of one file may take together.
const MAX_LIST_BYTES: usize = 384 << 20;
/// What the allocator takes for a list besides its items.
const BYTES_PER_LIST: usize = 32;

thread_local! {
    /// A derived `Deserialize` cannot pass a value on to its fields, so the lists share their limit here.
    static LIST_BYTES_LEFT: Cell<usize> = const { Cell::new(0) };
}

fn reserve<E: de::Error>(bytes: usize) -> Result<(), E> {
    let left = LIST_BYTES_LEFT.get().checked_sub(bytes).ok_or_else(|| E::custom(TOO_LONG))?;
    LIST_BYTES_LEFT.set(left);
    Ok(())
}

fn collect<T, E: de::Error>(mut next: impl FnMut() -> Result<Option<T>, E>) -> Result<Vec<T>, E> {
    reserve(BYTES_PER_LIST)?;
    let mut items = Vec::new();
    while let Some(item) = next()? {
        reserve(size_of::<T>())?;
        items.push(item);
    }
    items.shrink_to_fit();
    Ok(items)
}

/// The items of an array, which count towards the limit.
pub struct List<T>(pub Vec<T>);

/// The entries of an object whose keys are numbers, which count towards the limit.
pub struct ById<T>(pub Vec<(u64, T)>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

struct ListVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = List<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        collect(|| list.next_element()).map(List)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_seq(ListVisitor(PhantomData))
    }
}

struct ByIdVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ByIdVisitor<T> {
    type Value = ById<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("objects by their id")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        collect(|| map.next_entry()).map(ById)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ById<T> {
    fn deserialize<D: Deserializer<'de>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_map(ByIdVisitor(PhantomData))
    }
}

/// Whether a text begins like a JSON object.
pub fn matches(head: &str) -> bool {
    head.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
}

/// `is_recognised` says whether the file is known to be a `T`. If it is, a field of the wrong type is damage.
pub fn parse<T: DeserializeOwned>(input: &mut dyn Read, is_recognised: bool) -> Result<T> {
    LIST_BYTES_LEFT.set(MAX_LIST_BYTES);
    let mut input = BufReader::new(input.take(MAX_BYTES));
    let error = match serde_json::from_reader(&mut input) {
        Ok(parsed) => return Ok(parsed),
        Err(error) => error,
    };
    if input.get_ref().limit() == 0 {
        bail!("JSON may hold {} MiB at most; record less", MAX_BYTES >> 20);
    }
    Err(match error.classify() {
        Category::Io => io::Error::from(error).into(),
        Category::Eof => anyhow!(CUT_SHORT),
        Category::Data if error.to_string().starts_with(TOO_LONG) => anyhow!(TOO_LONG),
        Category::Data if !is_recognised => anyhow!(UNKNOWN_FORMAT),
        Category::Data | Category::Syntax => {
            anyhow!("its JSON is damaged ({error}); copy or record it again")
        }
    })
}

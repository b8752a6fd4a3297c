//! The metadata event of a JFR chunk, which describes the fields of every type of event and of constant.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::stream::{JfrString, Stream};

/// The JDK's own metadata has about 10,000 elements and 3,000 strings.
const MAX_ITEMS: u64 = 1_000_000;
const MAX_NAME_BYTES: usize = 1024;
const MAX_NESTING: usize = 16;

/// How a value is stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    /// This many bytes.
    Fixed(u64),
    Number,
    String,
    /// Its fields, one after another.
    Fields,
}

pub struct Class {
    pub name: String,
    pub encoding: Encoding,
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: String,
    pub class: u64,
    /// The field holds the key of an entry in the constant pool of its class.
    pub is_pooled: bool,
    pub is_array: bool,
}

pub type Classes = FxHashMap<u64, Class>;

struct Reader<'a> {
    stream: Stream<'a>,
    strings: Vec<Cow<'a, str>>,
    classes: Classes,
    elements_read: u64,
}

/// The attributes that matter here, of an element that describes a class or a field.
#[derive(Default)]
struct Attributes {
    name: String,
    id: Option<u64>,
    class: Option<u64>,
    is_pooled: bool,
    is_array: bool,
}

fn encoding_of(class: &str) -> Encoding {
    match class {
        "boolean" | "byte" => Encoding::Fixed(1),
        "float" => Encoding::Fixed(4),
        "double" => Encoding::Fixed(8),
        "char" | "short" | "int" | "long" => Encoding::Number,
        "java.lang.String" => Encoding::String,
        _ => Encoding::Fields,
    }
}

impl Reader<'_> {
    /// Reads the index of a string. A long string is a description, and never a name or a number.
    fn string(&mut self) -> Option<&str> {
        let text = self.strings.get(usize::try_from(self.stream.number()?).ok()?)?;
        Some(if text.len() <= MAX_NAME_BYTES { text } else { "" })
    }

    fn attributes(&mut self) -> Option<Attributes> {
        let mut attributes = Attributes::default();
        for _ in 0..self.stream.number()? {
            self.count_element()?;
            match self.string()? {
                "name" => attributes.name = self.string()?.into(),
                "id" => attributes.id = self.string()?.parse().ok(),
                "class" => attributes.class = self.string()?.parse().ok(),
                "constantPool" => attributes.is_pooled = self.string()? == "true",
                "dimension" => attributes.is_array = self.string()? != "0",
                _ => self.stream.skip_numbers(1)?,
            }
        }
        Some(attributes)
    }

    fn count_element(&mut self) -> Option<()> {
        self.elements_read += 1;
        (self.elements_read <= MAX_ITEMS).then_some(())
    }

    /// Reads an element with its children. If it is a field, it is added to `fields_of_parent`.
    fn element(&mut self, depth: usize, fields_of_parent: &mut Vec<Field>) -> Option<()> {
        self.count_element().filter(|()| depth <= MAX_NESTING)?;
        let kind = self.string()?.to_owned();
        let Attributes { name, id, class, is_pooled, is_array } = self.attributes()?;
        let mut fields = Vec::new();
        for _ in 0..self.stream.number()? {
            self.element(depth + 1, &mut fields)?;
        }
        if kind == "class" {
            self.classes.insert(id?, Class { encoding: encoding_of(&name), name, fields });
        } else if kind == "field" {
            fields_of_parent.push(Field { name, class: class?, is_pooled, is_array });
        }
        Some(())
    }
}

/// `event` is the fields of the metadata event.
pub fn classes(mut event: Stream) -> Option<Classes> {
    // Its start, its duration and its id.
    event.skip_numbers(3)?;
    let mut strings = Vec::new();
    for _ in 0..event.number().filter(|&count| count <= MAX_ITEMS)? {
        strings.push(match event.string()? {
            JfrString::Inline(text) => text,
            JfrString::Null | JfrString::Pooled(_) => "".into(),
        });
    }
    let mut reader = Reader { stream: event, strings, classes: Classes::default(), elements_read: 0 };
    reader.element(0, &mut Vec::new())?;
    Some(reader.classes)
}

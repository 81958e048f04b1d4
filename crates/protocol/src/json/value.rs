//! The parser's output for one JSON value.

use std::{borrow::Cow, cmp::Ordering, ops::Range};

use super::{Error, Parser, excerpt, number, unescape_line_separators};

/// The number of fields that [`Value::parse`] makes room for in advance.
const TYPICAL_FIELDS: usize = 32;

/// One JSON value in compact and in canonical form. Reading another value into it reuses its
/// buffers.
#[derive(Debug, Default)]
pub struct Value<'a> {
    pub(super) compact: String,
    pub(super) canonical: String,
    /// During parsing, a stack of the fields of all open objects, outermost first. Afterwards, the
    /// fields of the top-level object.
    pub(super) fields: Vec<Field<'a>>,
    /// A reusable buffer for [`Self::sort_fields`].
    sort_buffer: String,
}

/// One key and value of a JSON object.
#[derive(Debug)]
pub(super) struct Field<'a> {
    pub key: Cow<'a, str>,
    /// The field's value as written in the input.
    pub source: &'a str,
    /// The byte range of `"key":value` in the canonical form, before the fields are sorted.
    pub span: Range<usize>,
}

impl<'a> Value<'a> {
    /// Parses a text that contains exactly one value.
    ///
    /// An escaped line separator counts towards the size limit as the character itself would, so
    /// every object that a feed serves can be parsed.
    pub fn parse(text: &'a str) -> Result<Self, Error> {
        let mut parser = Parser::new(text);
        if text.len() > parser.max_value_bytes {
            parser.max_value_bytes += text.len() - unescape_line_separators(text).len();
        }
        let buffer = || String::with_capacity(text.len().min(parser.max_value_bytes));
        let mut value = Self {
            compact: buffer(),
            canonical: buffer(),
            fields: Vec::with_capacity(TYPICAL_FIELDS),
            sort_buffer: buffer(),
        };
        parser.read(&mut value)?;
        parser.expect_end()?;
        Ok(value)
    }

    /// Returns the value as it was written, without insignificant whitespace.
    pub fn compact(&self) -> &str {
        &self.compact
    }

    /// Returns the value in RFC 8785 form, except that an integer whose value RFC 8785 would change
    /// is written as a string of its digits.
    pub fn canonical(&self) -> &str {
        &self.canonical
    }

    /// Returns a top-level field of an object, or [`Scalar::Null`] if there is no such field.
    pub fn member(&self, key: &str) -> Scalar<'a> {
        let field = self.fields.iter().find(|field| field.key == key);
        field.map_or(Scalar::Null, |field| Scalar::of(field.source))
    }

    pub(super) fn clear(&mut self) {
        self.compact.clear();
        self.canonical.clear();
        self.fields.clear();
    }

    /// Sorts one object's fields by key in the canonical form, and fails if a key is repeated.
    ///
    /// The object's fields are `self.fields[first..]`. They must be the last text that was appended
    /// to the canonical form.
    pub(super) fn sort_fields(&mut self, first: usize) -> Result<(), Error> {
        let fields = &mut self.fields[first..];
        if fields.is_sorted_by(|a, b| utf16_order(&a.key, &b.key).is_lt()) {
            return Ok(());
        }
        let start = fields[0].span.start;
        fields.sort_unstable_by(|a, b| utf16_order(&a.key, &b.key));
        if let Some(pair) = fields.windows(2).find(|pair| pair[0].key == pair[1].key) {
            return Err(Error::RepeatedKey(excerpt(&pair[0].key)));
        }
        self.sort_buffer.clear();
        for field in fields {
            self.sort_buffer.push_str(&self.canonical[field.span.clone()]);
            self.sort_buffer.push(',');
        }
        self.sort_buffer.pop();
        self.canonical.truncate(start);
        self.canonical.push_str(&self.sort_buffer);
        Ok(())
    }
}

/// Compares two keys by their UTF-16 code units, as RFC 8785 requires, without re-encoding them.
///
/// UTF-8 byte order equals UTF-16 order, except that U+E000 to U+FFFF (lead bytes EE and EF) must
/// sort after the characters that need surrogate pairs (lead bytes F0 to F4). Adding 0x10 to EE and
/// EF moves them there.
fn utf16_order(a: &str, b: &str) -> Ordering {
    let rank = |byte: u8| if matches!(byte, 0xEE | 0xEF) { byte + 0x10 } else { byte };
    match a.bytes().zip(b.bytes()).find(|(a, b)| a != b) {
        Some((a, b)) => rank(a).cmp(&rank(b)),
        None => a.len().cmp(&b.len()),
    }
}

/// The type of a JSON value, with the content of strings and integers. That is enough to validate
/// names, ids and versions.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Scalar<'a> {
    /// `null`, or a field that is absent.
    #[default]
    Null,
    /// The content of a string, unescaped.
    String(Cow<'a, str>),
    /// The sign and digits of a number that has no fraction or exponent.
    Integer(&'a str),
    Object,
    /// An array, a boolean, or a number with a fraction or an exponent.
    Other,
}

impl<'a> Scalar<'a> {
    /// Classifies the source text of a value that the parser has already validated.
    pub(super) fn of(source: &'a str) -> Self {
        match source.as_bytes().first() {
            Some(b'n') => Self::Null,
            Some(b'{') => Self::Object,
            Some(b'"') => unquote(source).map_or(Self::Other, Self::String),
            _ if number::is_integer(source) => Self::Integer(source),
            _ => Self::Other,
        }
    }
}

/// Removes the quotes from a JSON string, and decodes its escapes.
pub(super) fn unquote(quoted: &str) -> Result<Cow<'_, str>, Error> {
    if !quoted.contains('\\') {
        return Ok(quoted[1..quoted.len() - 1].into());
    }
    serde_json::from_str::<String>(quoted).map(Cow::Owned).map_err(|_| {
        // Work out which error to report. `IgnoredAny` validates the syntax of escapes, but not
        // that surrogates are paired. If it accepts the string, a lone surrogate is the cause.
        match serde_json::from_str::<serde::de::IgnoredAny>(quoted) {
            Ok(_) => Error::LoneSurrogate,
            Err(_) => Error::InvalidEscape,
        }
    })
}

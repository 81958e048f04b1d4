//! What the parser makes of one value.

use std::{borrow::Cow, cmp::Ordering, ops::Range};

use super::{Error, Parser, excerpt, number};

/// One JSON value in two spellings. Reading into it again reuses its buffers.
#[derive(Debug, Default)]
pub struct Value<'a> {
    pub(super) compact: String,
    pub(super) canonical: String,
    /// The members of the objects being read, outermost first. Only the top level's remain.
    pub(super) members: Vec<Member<'a>>,
    reordered: String,
}

#[derive(Debug)]
pub(super) struct Member<'a> {
    pub key: Cow<'a, str>,
    pub source: &'a str,
    /// Where `"key":value` stood in the canonical form, before the members were sorted.
    pub span: Range<usize>,
}

impl<'a> Value<'a> {
    /// Reads a text that holds exactly one value.
    pub fn parse(text: &'a str) -> Result<Self, Error> {
        let (mut parser, mut value) = (Parser::new(text), Self::default());
        parser.read(&mut value)?;
        parser.expect_end()?;
        Ok(value)
    }

    /// The value as it was written, without insignificant whitespace.
    pub fn compact(&self) -> &str {
        &self.compact
    }

    /// The value in RFC 8785, with integers that it would change as strings.
    pub fn canonical(&self) -> &str {
        &self.canonical
    }

    /// A top-level member of an object.
    pub fn member(&self, key: &str) -> Scalar<'a> {
        let member = self.members.iter().find(|member| member.key == key);
        member.map_or(Scalar::Null, |member| Scalar::of(member.source))
    }

    pub(super) fn clear(&mut self) {
        self.compact.clear();
        self.canonical.clear();
        self.members.clear();
    }

    /// Puts the members from `first` on, which end the canonical form so far, in key order.
    pub(super) fn sort_members(&mut self, first: usize) -> Result<(), Error> {
        let members = &mut self.members[first..];
        if members.is_sorted_by(|a, b| utf16_order(&a.key, &b.key).is_lt()) {
            return Ok(());
        }
        let start = members[0].span.start;
        members.sort_unstable_by(|a, b| utf16_order(&a.key, &b.key));
        if let Some(pair) = members.windows(2).find(|pair| pair[0].key == pair[1].key) {
            return Err(Error::RepeatedKey(excerpt(&pair[0].key)));
        }
        self.reordered.clear();
        for member in members {
            self.reordered.push_str(&self.canonical[member.span.clone()]);
            self.reordered.push(',');
        }
        self.reordered.pop();
        self.canonical.truncate(start);
        self.canonical.push_str(&self.reordered);
        Ok(())
    }
}

/// UTF-8 sorts as UTF-16 does, except that U+E000 to U+FFFF (lead bytes EE and EF) belong after
/// the characters that need surrogates (lead bytes from F0).
fn utf16_order(a: &str, b: &str) -> Ordering {
    let rank = |byte: u8| if matches!(byte, 0xEE | 0xEF) { byte + 0x10 } else { byte };
    match a.bytes().zip(b.bytes()).find(|(a, b)| a != b) {
        Some((a, b)) => rank(a).cmp(&rank(b)),
        None => a.len().cmp(&b.len()),
    }
}

/// A value, as far as names and versions need to know it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Scalar<'a> {
    /// Null, or left out.
    #[default]
    Null,
    String(Cow<'a, str>),
    /// The digits, with their sign.
    Integer(&'a str),
    Object,
    Other,
}

impl<'a> Scalar<'a> {
    /// Classifies a value's text that the parser has accepted.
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

pub(super) fn unquote(quoted: &str) -> Result<Cow<'_, str>, Error> {
    if !quoted.contains('\\') {
        return Ok(quoted[1..quoted.len() - 1].into());
    }
    serde_json::from_str::<String>(quoted).map(Cow::Owned).map_err(|_| {
        // Skipping a string checks the form of its escapes, but not that surrogates pair up.
        match serde_json::from_str::<serde::de::IgnoredAny>(quoted) {
            Ok(_) => Error::LoneSurrogate,
            Err(_) => Error::InvalidEscape,
        }
    })
}

//! The grammar of JSON.

use std::borrow::Cow;

use super::{
    Error, Scalar, Value, number, quote,
    value::{Member, unquote},
};
use crate::limits;

/// Reads values from a text, one after another.
#[derive(Debug)]
pub struct Parser<'a> {
    text: &'a str,
    at: usize,
}

/// A string token: as written, and what it means.
struct Text<'a> {
    quoted: &'a str,
    meaning: Cow<'a, str>,
}

impl Text<'_> {
    fn write_to(&self, value: &mut Value) {
        value.compact.push_str(self.quoted);
        match &self.meaning {
            Cow::Borrowed(_) => value.canonical.push_str(self.quoted),
            Cow::Owned(unescaped) => value.canonical.push_str(&quote(unescaped)),
        }
    }
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// The byte offset of the next token, or of the last error.
    pub fn offset(&self) -> usize {
        self.at
    }

    pub fn seek(&mut self, offset: usize) {
        self.at = offset;
    }

    /// The first byte of the next token.
    pub fn peek(&mut self) -> Option<u8> {
        while matches!(self.byte(), Some(b' ' | b'\t' | b'\n' | b'\r')) {
            self.at += 1;
        }
        self.byte()
    }

    /// Passes over `token` if it comes next.
    pub fn eat(&mut self, token: &str) -> bool {
        self.peek();
        let found = self.text.as_bytes()[self.at..].starts_with(token.as_bytes());
        if found {
            self.at += token.len();
        }
        found
    }

    pub fn expect_end(&mut self) -> Result<(), Error> {
        match self.peek() {
            None => Ok(()),
            Some(_) => Err(self.unexpected("nothing more")),
        }
    }

    /// Reads the next value into `value`.
    pub fn read(&mut self, value: &mut Value<'a>) -> Result<Scalar<'a>, Error> {
        value.clear();
        self.value(value, 1).map(Scalar::of)
    }

    /// Reads an object, leaving each member's value to `read_value`, which is given the key.
    pub fn members(
        &mut self,
        mut read_value: impl FnMut(&mut Self, &str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.eat("{") {
            return Err(self.unexpected("a JSON object"));
        }
        self.items("}", "',' or '}'", |parser| {
            let key = parser.key()?;
            read_value(parser, &key.meaning)
        })
    }

    /// Reads the rest of an array whose `[` has been passed.
    pub fn elements(
        &mut self,
        read_element: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.items("]", "',' or ']'", read_element)
    }

    #[inline]
    fn items(
        &mut self,
        close: &str,
        expected: &'static str,
        mut read_item: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.eat(close) {
            return Ok(());
        }
        loop {
            read_item(self)?;
            if !self.eat(",") {
                return if self.eat(close) { Ok(()) } else { Err(self.unexpected(expected)) };
            }
        }
    }

    /// Appends the next value to `out`, and returns it as written.
    fn value(&mut self, out: &mut Value<'a>, depth: usize) -> Result<&'a str, Error> {
        let first = self.peek();
        let start = self.at;
        match first {
            Some(b'{' | b'[') if depth > limits::NESTING => return Err(Error::TooDeep),
            Some(b'{') => self.object(out, depth)?,
            Some(b'[') => self.array(out, depth)?,
            Some(b'"') => self.string()?.write_to(out),
            Some(b'-' | b'0'..=b'9') => {
                let number = self.number()?;
                out.compact.push_str(number);
                number::write_canonical(number, &mut out.canonical)?;
            }
            _ => {
                let literal = ["true", "false", "null"].into_iter().find(|word| self.eat(word));
                write_both(out, literal.ok_or_else(|| self.unexpected("a JSON value"))?);
            }
        }
        if out.compact.len() > limits::OBJECT_BYTES {
            return Err(Error::TooLarge);
        }
        Ok(&self.text[start..self.at])
    }

    fn object(&mut self, out: &mut Value<'a>, depth: usize) -> Result<(), Error> {
        let first = out.members.len();
        self.at += 1;
        write_both(out, "{");
        self.items("}", "',' or '}'", |parser| {
            if out.members.len() > first {
                write_both(out, ",");
            }
            let start = out.canonical.len();
            let key = parser.key()?;
            key.write_to(out);
            write_both(out, ":");
            let source = parser.value(out, depth + 1)?;
            out.members.push(Member { key: key.meaning, source, span: start..out.canonical.len() });
            Ok(())
        })?;
        out.sort_members(first)?;
        if depth > 1 {
            out.members.truncate(first);
        }
        write_both(out, "}");
        Ok(())
    }

    fn array(&mut self, out: &mut Value<'a>, depth: usize) -> Result<(), Error> {
        let mut separator = "";
        self.at += 1;
        write_both(out, "[");
        self.elements(|parser| {
            write_both(out, std::mem::replace(&mut separator, ","));
            parser.value(out, depth + 1).map(drop)
        })?;
        write_both(out, "]");
        Ok(())
    }

    /// Reads a key and its colon.
    fn key(&mut self) -> Result<Text<'a>, Error> {
        if self.peek() != Some(b'"') {
            return Err(self.unexpected("a key in double quotes"));
        }
        let key = self.string()?;
        if self.eat(":") { Ok(key) } else { Err(self.unexpected("':'")) }
    }

    fn string(&mut self) -> Result<Text<'a>, Error> {
        let start = self.at;
        let mut has_escapes = false;
        self.at += 1;
        loop {
            self.skip_while(|byte| !matches!(byte, b'"' | b'\\' | ..0x20));
            match self.byte() {
                Some(b'"') => break,
                Some(b'\\') => {
                    has_escapes = true;
                    self.at += 1;
                    self.skip_one(|byte| matches!(byte, b'"' | b'\\'));
                }
                _ => return Err(self.unexpected("the string's closing quote")),
            }
        }
        self.at += 1;
        let quoted = &self.text[start..self.at];
        let meaning =
            if has_escapes { unquote(quoted)? } else { quoted[1..quoted.len() - 1].into() };
        Ok(Text { quoted, meaning })
    }

    fn number(&mut self) -> Result<&'a str, Error> {
        let start = self.at;
        self.skip_one(|byte| byte == b'-');
        if !self.skip_one(|byte| byte == b'0') {
            self.digits()?;
        }
        if self.skip_one(|byte| byte == b'.') {
            self.digits()?;
        }
        if self.skip_one(|byte| matches!(byte, b'e' | b'E')) {
            self.skip_one(|byte| matches!(byte, b'+' | b'-'));
            self.digits()?;
        }
        Ok(&self.text[start..self.at])
    }

    fn digits(&mut self) -> Result<(), Error> {
        match self.skip_while(|byte| byte.is_ascii_digit()) {
            0 => Err(self.unexpected("a digit")),
            _ => Ok(()),
        }
    }

    fn byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    fn skip_one(&mut self, matches: impl Fn(u8) -> bool) -> bool {
        let found = self.byte().is_some_and(matches);
        self.at += usize::from(found);
        found
    }

    fn skip_while(&mut self, matches: impl Fn(u8) -> bool) -> usize {
        let rest = &self.text.as_bytes()[self.at..];
        let count = rest.iter().position(|&byte| !matches(byte)).unwrap_or(rest.len());
        self.at += count;
        count
    }

    #[cold]
    fn unexpected(&self, expected: &'static str) -> Error {
        match self.text[self.at..].chars().next() {
            None => Error::Truncated(expected),
            Some('\0') => Error::Nul,
            Some(found) => Error::Unexpected { expected, found },
        }
    }
}

#[inline]
fn write_both(out: &mut Value, token: &str) {
    out.compact.push_str(token);
    out.canonical.push_str(token);
}

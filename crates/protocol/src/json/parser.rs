//! A recursive-descent JSON parser, which writes the canonical form as it reads. The compact form is
//! copied from the input afterwards.

use std::borrow::Cow;

use super::{
    Error, Scalar, Value, number, plain_prefix, quote,
    value::{Field, unquote},
};
use crate::limits;

/// Reads consecutive JSON values from a text.
#[derive(Debug)]
pub struct Parser<'a> {
    text: &'a str,
    /// The byte offset of the first unread byte.
    offset: usize,
    /// Where the current top-level value begins, plus the whitespace that has been skipped in it. The
    /// distance to `offset` is therefore the length of the compact form so far.
    compact_start: usize,
    /// The maximum length of a value's compact form.
    pub(super) max_value_bytes: usize,
}

/// A JSON string in the input.
struct StringToken<'a> {
    /// The string as written, including its quotes.
    quoted: &'a str,
    /// The string's content. It is borrowed if and only if the string has no escapes.
    unescaped: Cow<'a, str>,
}

impl StringToken<'_> {
    #[inline]
    fn write_to(&self, value: &mut Value) {
        match &self.unescaped {
            // A string without escapes is already in canonical form.
            Cow::Borrowed(_) => value.canonical.push_str(self.quoted),
            Cow::Owned(content) => value.canonical.push_str(&quote(content)),
        }
    }
}

impl<'a> Parser<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0, compact_start: 0, max_value_bytes: limits::OBJECT_BYTES }
    }

    /// Returns the byte offset of the first unread byte. After an error, this is where the error
    /// was detected.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Moves to a byte offset, which must be a character boundary in the text.
    pub fn seek(&mut self, offset: usize) {
        self.offset = offset;
    }

    /// Skips whitespace, and returns the first byte of the next token without consuming it.
    #[inline]
    pub fn peek(&mut self) -> Option<u8> {
        while matches!(self.current_byte(), Some(b' ' | b'\t' | b'\n' | b'\r')) {
            self.offset += 1;
            self.compact_start += 1;
        }
        self.current_byte()
    }

    /// Skips whitespace, and consumes `token` if it comes next. Returns whether it did.
    #[inline]
    pub fn eat(&mut self, token: &str) -> bool {
        self.peek();
        let found = self.text.as_bytes()[self.offset..].starts_with(token.as_bytes());
        if found {
            self.offset += token.len();
        }
        found
    }

    /// Fails if anything other than whitespace remains.
    pub fn expect_end(&mut self) -> Result<(), Error> {
        match self.peek() {
            None => Ok(()),
            Some(_) => Err(self.unexpected("nothing more")),
        }
    }

    /// Reads the next value into `value`, replacing its contents, and returns the value's type.
    pub fn read(&mut self, value: &mut Value<'a>) -> Result<Scalar<'a>, Error> {
        value.clear();
        self.peek();
        let start = self.offset;
        self.compact_start = start;
        let source = self.read_value(value, 1)?;
        if self.compact_start == start {
            value.compact.push_str(source);
        } else {
            push_without_whitespace(&mut value.compact, source);
        }
        Ok(Scalar::of(source))
    }

    /// Reads an object. For each field, calls `read_field` with the key, and `read_field` must
    /// consume the field's value. Repeated keys are not detected here.
    pub fn members(
        &mut self,
        mut read_field: impl FnMut(&mut Self, &str) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.eat("{") {
            return Err(self.unexpected("a JSON object"));
        }
        self.read_items("}", "',' or '}'", |parser| {
            let key = parser.read_key()?;
            read_field(parser, &key.unescaped)
        })
    }

    /// Reads the rest of an array whose `[` has been consumed. Each call of `read_element` must
    /// consume one element.
    pub fn elements(
        &mut self,
        read_element: impl FnMut(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.read_items("]", "',' or ']'", read_element)
    }

    /// Reads comma-separated items up to and including `close`. `expected` describes what may
    /// follow an item, for the error message.
    #[inline(always)]
    fn read_items(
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

    /// Appends the next value to `out`, and returns its source text. The outermost value has a
    /// `depth` of 1.
    fn read_value(&mut self, out: &mut Value<'a>, depth: usize) -> Result<&'a str, Error> {
        let first_byte = self.peek();
        let start = self.offset;
        match first_byte {
            Some(b'{' | b'[') if depth > limits::NESTING => return Err(Error::TooDeep),
            Some(b'{') => self.read_object(out, depth)?,
            Some(b'[') => self.read_array(out, depth)?,
            Some(b'"') => self.read_string()?.write_to(out),
            Some(b'-' | b'0'..=b'9') => {
                let number = self.read_number()?;
                number::write_canonical(number, &mut out.canonical)?;
            }
            _ => {
                let literal = ["true", "false", "null"].into_iter().find(|word| self.eat(word));
                out.canonical.push_str(literal.ok_or_else(|| self.unexpected("a JSON value"))?);
            }
        }
        if self.offset - self.compact_start > self.max_value_bytes {
            return Err(Error::TooLarge);
        }
        Ok(&self.text[start..self.offset])
    }

    fn read_object(&mut self, out: &mut Value<'a>, depth: usize) -> Result<(), Error> {
        let first_field = out.fields.len();
        self.offset += 1;
        out.canonical.push('{');
        self.read_items("}", "',' or '}'", |parser| {
            if out.fields.len() > first_field {
                out.canonical.push(',');
            }
            let start = out.canonical.len();
            let key = parser.read_key()?;
            key.write_to(out);
            out.canonical.push(':');
            let source = parser.read_value(out, depth + 1)?;
            out.fields.push(Field { key: key.unescaped, source, span: start..out.canonical.len() });
            Ok(())
        })?;
        out.sort_fields(first_field)?;
        // Only the outermost object's fields are kept, for `Value::member`.
        if depth > 1 {
            out.fields.truncate(first_field);
        }
        out.canonical.push('}');
        Ok(())
    }

    fn read_array(&mut self, out: &mut Value<'a>, depth: usize) -> Result<(), Error> {
        let mut is_first = true;
        self.offset += 1;
        out.canonical.push('[');
        self.elements(|parser| {
            if !std::mem::take(&mut is_first) {
                out.canonical.push(',');
            }
            parser.read_value(out, depth + 1).map(drop)
        })?;
        out.canonical.push(']');
        Ok(())
    }

    /// Reads a key and its colon.
    #[inline]
    fn read_key(&mut self) -> Result<StringToken<'a>, Error> {
        if self.peek() != Some(b'"') {
            return Err(self.unexpected("a key in double quotes"));
        }
        let key = self.read_string()?;
        if self.eat(":") { Ok(key) } else { Err(self.unexpected("':'")) }
    }

    #[inline]
    fn read_string(&mut self) -> Result<StringToken<'a>, Error> {
        let start = self.offset;
        let mut has_escapes = false;
        self.offset += 1;
        loop {
            self.offset += plain_prefix(&self.text.as_bytes()[self.offset..]);
            match self.current_byte() {
                Some(b'"') => break,
                Some(b'\\') => {
                    has_escapes = true;
                    self.offset += 1;
                    // Only these two escapes affect where the string ends. `unquote` validates
                    // the others.
                    self.skip_one(|byte| matches!(byte, b'"' | b'\\'));
                }
                _ => return Err(self.unexpected("the string's closing quote")),
            }
        }
        self.offset += 1;
        let quoted = &self.text[start..self.offset];
        let unescaped =
            if has_escapes { unquote(quoted)? } else { quoted[1..quoted.len() - 1].into() };
        Ok(StringToken { quoted, unescaped })
    }

    fn read_number(&mut self) -> Result<&'a str, Error> {
        let start = self.offset;
        self.skip_one(|byte| byte == b'-');
        if !self.skip_one(|byte| byte == b'0') {
            self.read_digits()?;
        }
        if self.skip_one(|byte| byte == b'.') {
            self.read_digits()?;
        }
        if self.skip_one(|byte| matches!(byte, b'e' | b'E')) {
            self.skip_one(|byte| matches!(byte, b'+' | b'-'));
            self.read_digits()?;
        }
        Ok(&self.text[start..self.offset])
    }

    /// Consumes one or more digits.
    fn read_digits(&mut self) -> Result<(), Error> {
        match self.skip_while(|byte| byte.is_ascii_digit()) {
            0 => Err(self.unexpected("a digit")),
            _ => Ok(()),
        }
    }

    fn current_byte(&self) -> Option<u8> {
        self.text.as_bytes().get(self.offset).copied()
    }

    /// Consumes the next byte if it matches, and returns whether it did.
    fn skip_one(&mut self, matches: impl Fn(u8) -> bool) -> bool {
        let found = self.current_byte().is_some_and(matches);
        self.offset += usize::from(found);
        found
    }

    /// Consumes bytes while they match, and returns their number.
    fn skip_while(&mut self, matches: impl Fn(u8) -> bool) -> usize {
        let rest = &self.text.as_bytes()[self.offset..];
        let count = rest.iter().position(|&byte| !matches(byte)).unwrap_or(rest.len());
        self.offset += count;
        count
    }

    #[cold]
    fn unexpected(&self, expected: &'static str) -> Error {
        match self.text[self.offset..].chars().next() {
            None => Error::Truncated(expected),
            Some('\0') => Error::Nul,
            Some(found) => Error::Unexpected { expected, found },
        }
    }
}

/// Appends valid JSON without the whitespace between its tokens.
fn push_without_whitespace(out: &mut String, json: &str) {
    let (bytes, mut copied_to, mut offset) = (json.as_bytes(), 0, 0);
    while let Some(&byte) = bytes.get(offset) {
        offset += 1;
        match byte {
            b' ' | b'\t' | b'\n' | b'\r' => {
                out.push_str(&json[copied_to..offset - 1]);
                copied_to = offset;
            }
            b'"' => loop {
                offset += plain_prefix(&bytes[offset..]) + 1;
                if bytes[offset - 1] == b'"' {
                    break;
                }
                // The byte after a backslash cannot end the string.
                offset += 1;
            },
            _ => {}
        }
    }
    out.push_str(&json[copied_to..]);
}

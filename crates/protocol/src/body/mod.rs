//! Reading a request's body into changes: JSON values one after another, or one array.

mod envelope;

use envelope::{Envelope, Refusal};

use crate::{
    Change, CollectionName, Tenant,
    json::{self, Parser},
    limits,
};

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// What the request's query says about all of its changes.
#[derive(Debug, Clone, Default)]
pub struct Defaults {
    pub tenant: Option<Tenant>,
    pub collection: Option<CollectionName>,
    pub revision: u32,
    /// Each value is an object to upsert, with no change around it.
    pub bare_objects: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadChange {
    /// Counts the body's values from 0.
    pub index: usize,
    /// Counts the body's lines from 1.
    pub line: usize,
    pub detail: String,
    pub over_limit: bool,
}

/// Reads every change of `body`, or says what is wrong with up to 100 of them.
///
/// `id_field` gives a collection's id field, or `None` if there is no such collection.
pub fn read<'c>(
    body: &[u8],
    defaults: &Defaults,
    id_field: impl Fn(&CollectionName) -> Option<&'c str>,
) -> Result<Vec<Change>, Vec<BadChange>> {
    let mut findings = Findings { body, changes: Vec::new(), errors: Vec::new() };
    match str::from_utf8(body) {
        Ok(text) => read_text(text, defaults, &id_field, &mut findings),
        Err(error) => findings.refuse(
            error.valid_up_to(),
            "the text is not UTF-8; save it as UTF-8, not as UTF-16 or a code page".into(),
        ),
    }
    if findings.errors.is_empty() { Ok(findings.changes) } else { Err(findings.errors) }
}

fn read_text<'a, 'c>(
    text: &'a str,
    defaults: &Defaults,
    id_field: &impl Fn(&CollectionName) -> Option<&'c str>,
    findings: &mut Findings,
) {
    let mut envelope = Envelope::default();
    let mut read_one = |parser: &mut Parser<'a>, findings: &mut Findings| {
        parser.peek();
        let start = parser.offset();
        envelope.read(parser, defaults.bare_objects)?;
        if !findings.is_full() {
            findings.add(start, envelope.change(defaults, id_field));
        }
        Ok::<_, json::Error>(())
    };

    let mut parser = Parser::new(text);
    parser.eat(BYTE_ORDER_MARK);
    if parser.eat("[") {
        let read = parser.elements(|parser| read_one(parser, findings));
        if let Err(error) = read.and_then(|()| parser.expect_end()) {
            findings.refuse(parser.offset(), error.into());
        }
        return;
    }
    while !findings.is_full() && parser.peek().is_some() {
        let start = parser.offset();
        if let Err(error) = read_one(&mut parser, findings) {
            let resume = next_value(text.as_bytes(), start, parser.offset());
            // A value that was cut short is noticed only where the next one begins.
            let at = if resume <= parser.offset() { start } else { parser.offset() };
            findings.refuse(at, error.into());
            parser.seek(resume);
        }
        // Files that were joined each bring their own mark.
        parser.eat(BYTE_ORDER_MARK);
    }
}

/// Where to go on after a syntax error: at a line that opens an object, as top-level values do.
fn next_value(text: &[u8], start: usize, failed_at: usize) -> usize {
    let failed_line = memchr::memrchr(b'\n', &text[start..failed_at]).map_or(start, |n| start + n);
    memchr::memmem::find(&text[failed_line..], b"\n{").map_or(text.len(), |n| failed_line + n + 1)
}

struct Findings<'a> {
    body: &'a [u8],
    changes: Vec<Change>,
    errors: Vec<BadChange>,
}

impl Findings<'_> {
    fn count(&self) -> usize {
        self.changes.len() + self.errors.len()
    }

    fn is_full(&self) -> bool {
        self.errors.len() >= limits::REPORTED_ERRORS || self.count() > limits::BODY_CHANGES
    }

    fn add(&mut self, offset: usize, change: Result<Change, Refusal>) {
        match change {
            _ if self.count() == limits::BODY_CHANGES => self.refuse(
                offset,
                Refusal::over_limit("the body has more than the limit of 1,000,000 changes"),
            ),
            Ok(change) => self.changes.push(change),
            Err(refusal) => self.refuse(offset, refusal),
        }
    }

    fn refuse(&mut self, offset: usize, Refusal { detail, over_limit }: Refusal) {
        if !self.is_full() {
            let line = 1 + memchr::memchr_iter(b'\n', &self.body[..offset]).count();
            self.errors.push(BadChange { index: self.count(), line, detail, over_limit });
        }
    }
}

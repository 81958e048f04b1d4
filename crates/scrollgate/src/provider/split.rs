//! Cutting a file of changes into bodies, between values and in constant memory.
//!
//! It only follows strings and brackets. The server is the one judge of what is valid, so a file
//! gives the same result here as when it is posted whole.

use std::{
    fs::File,
    io::{self, BufRead, Read},
    path::Path,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use scrollgate_protocol::limits;

pub const PART_BYTES: usize = 2 * limits::MIB;
const PROGRESS: &str = "{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left";
const PROGRESS_WITHOUT_END: &str = "{spinner} {bytes}  {bytes_per_sec}";

/// A file, or with `-` standard input, and a bar for its bytes.
pub fn open(path: &Path) -> anyhow::Result<(Box<dyn Read + Send>, ProgressBar)> {
    if path.as_os_str() == "-" {
        return Ok((Box::new(io::stdin()), bar_for(None)));
    }
    Ok((Box::new(File::open(path)?), bar_for(Some(path.metadata()?.len()))))
}

pub fn bar_for(bytes: Option<u64>) -> ProgressBar {
    let template = if bytes.is_some() { PROGRESS } else { PROGRESS_WITHOUT_END };
    let style = ProgressStyle::with_template(template).expect("the templates are valid");
    bytes
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}

pub struct Part {
    pub body: Vec<u8>,
    /// How many of the file's lines end before it.
    pub lines_before: usize,
}

pub struct Splitter<R> {
    input: R,
    /// A part ends at the first chance after this size.
    part_bytes: usize,
    scanner: Scanner,
    /// The next part's first bytes, or `None` at the end.
    opening: Option<&'static [u8]>,
    lines: usize,
}

#[derive(Default)]
struct Scanner {
    /// Known from the file's first bracket.
    is_array: Option<bool>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Scanner {
    /// Says whether a part may end with this byte.
    fn take(&mut self, byte: u8) -> bool {
        if self.in_string {
            self.in_string = self.escaped || byte != b'"';
            self.escaped = !self.escaped && byte == b'\\';
            return false;
        }
        match byte {
            b'"' => self.in_string = true,
            b'{' | b'[' => {
                self.is_array.get_or_insert(byte == b'[');
                self.depth += 1;
            }
            b'}' | b']' => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0 && self.is_array == Some(false);
            }
            b',' => return self.depth == 1 && self.is_array == Some(true),
            _ => {}
        }
        false
    }
}

impl<R: BufRead> Splitter<R> {
    pub fn new(input: R, part_bytes: usize) -> Self {
        Self { input, part_bytes, scanner: Scanner::default(), opening: Some(b""), lines: 0 }
    }

    fn read_part(&mut self, body: &mut Vec<u8>) -> io::Result<()> {
        loop {
            let chunk = self.input.fill_buf()?;
            if chunk.is_empty() {
                return Ok(());
            }
            let mut sizes = body.len() + 1..;
            let end = chunk.iter().zip(&mut sizes).position(|(&byte, size)| {
                // A value that never ends is sent as far as it fits, for the server to say why.
                let must_end = size >= limits::BODY_BYTES
                    || (size + 4 > limits::BODY_BYTES && byte.is_ascii());
                (self.scanner.take(byte) && size >= self.part_bytes) || must_end
            });
            let taken = end.map_or(chunk.len(), |end| end + 1);
            body.extend_from_slice(&chunk[..taken]);
            self.input.consume(taken);
            if end.is_some() {
                let in_array = self.scanner.is_array == Some(true)
                    && body.pop_if(|last| *last == b',').is_some();
                body.extend(in_array.then_some(b']'));
                self.opening = Some(if in_array { b"[" } else { b"" });
                return Ok(());
            }
        }
    }
}

impl<R: BufRead> Iterator for Splitter<R> {
    type Item = io::Result<Part>;

    fn next(&mut self) -> Option<io::Result<Part>> {
        let (mut body, lines_before) = (self.opening.take()?.to_vec(), self.lines);
        let read = self.read_part(&mut body);
        self.lines += memchr::memchr_iter(b'\n', &body).count();
        Some(read.map(|()| Part { body, lines_before }))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;

    fn values_of(part: &Part, is_array: bool) -> Vec<Value> {
        if is_array {
            return serde_json::from_slice(&part.body).unwrap();
        }
        serde_json::Deserializer::from_slice(&part.body).into_iter().map(Result::unwrap).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_parts_hold_the_files_values(
            texts in prop::collection::vec(r#"[\]\[{}",\\\né]{0,6}"#, 1..20),
            is_array: bool,
            part_bytes in 1..200_usize,
        ) {
            let values: Vec<_> = texts.iter().map(|text| json!({ text: [text, { "n": [1, 2] }] })).collect();
            let file = match is_array {
                true => format!("{:#}", json!(values)),
                false => values.iter().map(|value| format!("{value:#}\r\n")).collect(),
            };
            let input = io::BufReader::with_capacity(7, file.as_bytes());
            let parts: Vec<_> = Splitter::new(input, part_bytes).map(Result::unwrap).collect();
            let read: Vec<_> = parts.iter().flat_map(|part| values_of(part, is_array)).collect();
            prop_assert_eq!(read, values);
            prop_assert!(parts.iter().all(|part| part.body.len() < part_bytes + 200));
        }
    }

    #[test]
    fn a_value_that_never_ends_is_cut_at_the_servers_limit() {
        let endless = io::Read::chain(&br#"{"a":""#[..], io::repeat(b'x'));
        let part = Splitter::new(io::BufReader::new(endless), 100).next().unwrap().unwrap();
        assert!(((31 << 20)..=(32 << 20)).contains(&part.body.len()));
    }
}

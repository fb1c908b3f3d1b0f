//! Opens a text file as UTF-8, whatever its compression and encoding.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

const BUFFER_BYTES: usize = 64 << 10;

pub fn encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).context("no encoding has this name")
}

pub struct TextFile {
    pub path: PathBuf,
    /// A byte-order mark outranks it.
    pub encoding: Option<&'static Encoding>,
}

/// How far into a file its reader has got.
pub struct Position(File);

impl Position {
    pub fn get(&self) -> Result<u64> {
        Ok((&self.0).stream_position()?)
    }
}

impl TextFile {
    pub fn open(&self) -> Result<(impl BufRead + use<>, Position)> {
        let file = File::open(&self.path)?;
        let (position, mut file) = (Position(file.try_clone()?), BufReader::with_capacity(BUFFER_BYTES, file));
        let source: Box<dyn BufRead> = match file.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(file))),
            _ => Box::new(file),
        };
        let decoded = Decoded { source, decoder: self.encoding.unwrap_or(UTF_8).new_decoder(), line: 1, ended: false };
        Ok((BufReader::with_capacity(BUFFER_BYTES, decoded), position))
    }
}

/// Fails on a bad byte, where the usual decoding readers would put a replacement character.
struct Decoded {
    source: Box<dyn BufRead>,
    decoder: Decoder,
    line: usize,
    ended: bool,
}

impl Read for Decoded {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        while !self.ended {
            let input = self.source.fill_buf()?;
            self.ended = input.is_empty();
            let (result, read, written) = self.decoder.decode_to_utf8_without_replacement(input, out, self.ended);
            self.source.consume(read);
            self.line += out[..written].iter().filter(|byte| **byte == b'\n').count();
            // UTF-16 with no byte-order mark passes for UTF-8 with a NUL after each letter.
            if matches!(result, DecoderResult::Malformed(..)) || out[..written].contains(&0) {
                let (line, name) = (self.line, self.decoder.encoding().name());
                let advice = "name its encoding, such as --encoding windows-1252 or --encoding utf-16le";
                return Err(std::io::Error::other(format!("line {line} is not {name} text: {advice}")));
            }
            if written > 0 {
                return Ok(written);
            }
        }
        Ok(0)
    }
}

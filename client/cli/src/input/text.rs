//! Opens a text file as UTF-8, whatever its compression and encoding.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

const BUFFER_BYTES: usize = 64 << 10;
/// Of the lines that are not ASCII, how much shows a legacy encoding.
const SAMPLE_BYTES: usize = 1 << 20;

pub fn encoding(label: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(label.as_bytes()).context("no encoding has this name")
}

pub struct TextFile {
    pub path: PathBuf,
    /// As the user knows it.
    pub name: PathBuf,
    /// A byte-order mark outranks it.
    encoding: &'static Encoding,
}

/// How far into a file its reader has got.
pub struct Position(File);

impl Position {
    pub fn get(&self) -> Result<u64> {
        Ok((&self.0).stream_position()?)
    }
}

impl TextFile {
    pub fn new(path: &Path, name: &Path, given: Option<&'static Encoding>) -> Result<Self> {
        let mut file = Self { path: path.into(), name: name.into(), encoding: given.unwrap_or(UTF_8) };
        if given.is_none() && std::io::copy(&mut file.open()?.0, &mut std::io::sink()).is_err() {
            file.encoding = file.other_encoding()?;
        }
        Ok(file)
    }

    /// Legacy encodings cannot be told apart for sure, so a file that looks like any but the usual one is refused.
    fn other_encoding(&self) -> Result<&'static Encoding> {
        let mut bytes = self.bytes()?.0;
        let mut sample = Vec::new();
        match bytes.fill_buf()? {
            [1..=0x7f, 0, ..] => return Ok(UTF_16LE),
            [0, 1..=0x7f, ..] => return Ok(UTF_16BE),
            start if Encoding::for_bom(start).is_some() => return Ok(UTF_8),
            _ => {}
        }
        let mut lines = bytes.split(b'\n');
        while sample.len() < SAMPLE_BYTES
            && let Some(line) = lines.next().transpose()?
        {
            match std::str::from_utf8(&line) {
                _ if line.is_ascii() => {}
                // Damaged UTF-8. Reading it names the line.
                Ok(_) => return Ok(UTF_8),
                Err(_) => sample.extend(line.into_iter().chain([b'\n'])),
            }
        }
        if sample.is_empty() {
            return Ok(UTF_8);
        }
        let mut detector = chardetng::EncodingDetector::new();
        detector.feed(&sample, true);
        // The domain is the detector's way to take a hint: here, Western Europe.
        let guess = detector.guess(Some(b"fr"), false);
        ensure!(
            guess.decode(&sample).0 == WINDOWS_1252.decode(&sample).0,
            "it is not UTF-8, and looks more like {0} than windows-1252: name its encoding, as in --encoding {0}",
            guess.name()
        );
        Ok(WINDOWS_1252)
    }

    fn bytes(&self) -> Result<(Box<dyn BufRead>, Position)> {
        let file = File::open(&self.path)?;
        let position = Position(file.try_clone()?);
        let mut file = BufReader::with_capacity(BUFFER_BYTES, file);
        Ok(match file.fill_buf()? {
            [0x1f, 0x8b, ..] => (Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(file))), position),
            _ => (Box::new(file), position),
        })
    }

    pub fn open(&self) -> Result<(impl BufRead + use<>, Position)> {
        let (source, position) = self.bytes()?;
        let decoded = Decoded { source, decoder: self.encoding.new_decoder(), line: 1, ended: false };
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
            // UTF-16 with no byte-order mark passes for UTF-8 with a NUL after each letter.
            let nul = out[..written].iter().position(|byte| *byte == 0);
            self.line += out[..nul.unwrap_or(written)].iter().filter(|byte| **byte == b'\n').count();
            let line = self.line;
            if nul.is_some() {
                let advice = "remove it, or if the file is UTF-16, give --encoding utf-16le";
                return Err(std::io::Error::other(format!("line {line} has a NUL character: {advice}")));
            } else if matches!(result, DecoderResult::Malformed(..)) {
                let name = self.decoder.encoding().name();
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

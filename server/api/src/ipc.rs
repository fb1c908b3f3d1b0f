//! Decodes Arrow IPC messages from strangers: sizes are checked before anything is allocated.

use std::collections::HashMap;
use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::reader::{read_dictionary, read_record_batch};
use arrow::ipc::{CompressionType, Message};
use bytes::Bytes;
use flatbuffers::{InvalidFlatbuffer, VerifierOptions};
use lakerun_base::budget::MIB;
use lakerun_base::{Error, Reason, Result, error, fail};

/// Starts each message of an IPC stream.
const MARKER: [u8; 4] = [0xff; 4];
const MAX_BATCH_ROWS: i64 = 1 << 27;
/// A header can point at one name or field any number of times, and each time is decoded into a copy.
const HEADER_GROWTH: usize = 8;
const FREE_HEADER_BYTES: usize = MIB;
/// Two for each field, and one for each entry of metadata.
const MAX_HEADER_TABLES: usize = 500_000;
/// In place of a length: this buffer of a compressed batch is not compressed.
const UNCOMPRESSED: i64 = -1;

pub(crate) fn malformed(cause: impl std::fmt::Display) -> Error {
    Reason::MalformedStream.because(cause)
}

/// Arrow's reader panics on some malformed input.
fn guarded<T>(decode: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(malformed("the Arrow message contradicts itself")))
}

fn parse(header: &[u8]) -> Result<Message<'_>> {
    let limits = VerifierOptions {
        max_apparent_size: FREE_HEADER_BYTES + HEADER_GROWTH * header.len(),
        max_tables: MAX_HEADER_TABLES,
        ..VerifierOptions::default()
    };
    arrow::ipc::root_as_message_with_opts(&limits, header).map_err(|cause| match cause {
        InvalidFlatbuffer::ApparentSizeTooLarge => {
            error!(LimitExceeded, "the Arrow header repeats its parts to over {HEADER_GROWTH} times its size")
        }
        InvalidFlatbuffer::DepthLimitReached => {
            error!(LimitExceeded, limit = "nesting", "the schema nests too deeply (limits.nesting)")
        }
        InvalidFlatbuffer::TooManyTables => {
            error!(LimitExceeded, limit = "columns", "the schema has too many columns (limits.columns)")
        }
        _ => malformed(format!(
            "the header is not an Arrow message: {}",
            cause.to_string().lines().next().unwrap_or_default()
        )),
    })
}

pub(crate) fn schema(header: &[u8]) -> Result<Schema> {
    let schema =
        parse(header)?.header_as_schema().ok_or_else(|| malformed("the first Arrow message must be a schema"))?;
    if !schema.endianness().equals_to_target_endianness() {
        fail!(MalformedStream, "big-endian Arrow is not supported");
    }
    guarded(|| Ok(arrow::ipc::convert::fb_to_schema(schema)))
}

/// A schema as `Schema.serialize()` gives it: behind a length, with or without a marker before that.
pub(crate) fn framed_schema(bytes: &[u8]) -> Result<Schema> {
    let header = bytes.strip_prefix(&MARKER).unwrap_or(bytes).get(4..).unwrap_or_default();
    schema(header).map_err(|error| match error.reason {
        Reason::MalformedStream => error!(InvalidRequest, "schema is not an Arrow IPC schema: {}", error.message),
        _ => error,
    })
}

pub(crate) fn frame_schema(schema: &Schema) -> Result<Vec<u8>> {
    Ok(arrow_flight::IpcMessage::try_from(arrow_flight::SchemaAsIpc::new(schema, &Default::default()))?.0.into())
}

pub(crate) fn buffer(bytes: Bytes) -> Buffer {
    // An empty slice may have any address, and Arrow checks its alignment all the same.
    if bytes.is_empty() { Buffer::default() } else { bytes.into() }
}

pub(crate) fn is_stream(bytes: &[u8]) -> bool {
    bytes.starts_with(&MARKER)
}

/// Takes the header and the body of the first message in a piece of an IPC stream.
pub(crate) fn next_message(stream: &mut Bytes) -> Result<Option<(Bytes, Bytes)>> {
    if stream.is_empty() {
        return Ok(None);
    }
    let mut take = |length: i64| match usize::try_from(length) {
        Ok(length) if length <= stream.len() => Ok(stream.split_to(length)),
        _ => Err(malformed("it ends inside an Arrow message")),
    };
    let length = take(8)?.strip_prefix(&MARKER).and_then(|length| length.try_into().ok()).map(i32::from_le_bytes);
    let header = take(length.ok_or_else(|| malformed("it is not an Arrow stream"))?.into())?;
    // A header of no bytes ends a stream.
    let body = take(if header.is_empty() { 0 } else { parse(&header)?.bodyLength() })?;
    Ok(Some((header, body)))
}

/// The batches and dictionaries that follow a schema.
pub(crate) struct Decoder {
    schema: SchemaRef,
    dictionaries: HashMap<i64, ArrayRef>,
    dictionary_bytes: HashMap<i64, usize>,
    max_bytes: usize,
}

fn batch_of<'a>(message: &Message<'a>) -> Result<arrow::ipc::RecordBatch<'a>> {
    let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
    batch.ok_or_else(|| malformed("only batches and dictionaries may follow the schema"))
}

fn buffers<'a>(batch: &arrow::ipc::RecordBatch, body: &'a [u8]) -> Result<Vec<&'a [u8]>> {
    let slice = |buffer: &arrow::ipc::Buffer| {
        body.get(usize::try_from(buffer.offset()).ok()?..)?.get(..usize::try_from(buffer.length()).ok()?)
    };
    let slices: Option<Vec<_>> = batch.buffers().into_iter().flatten().map(slice).collect();
    // Buffers that overlap would each be copied.
    let apart = |slices: &Vec<&[u8]>| slices.iter().map(|slice| slice.len()).sum::<usize>() <= body.len();
    slices.filter(apart).ok_or_else(|| malformed("the batch's buffers overlap or lie outside its body"))
}

/// A compressed buffer's declared length and its content.
fn split_length(buffer: &[u8]) -> Option<(i64, &[u8])> {
    buffer.split_first_chunk().map(|(length, content)| (i64::from_le_bytes(*length), content))
}

impl Decoder {
    pub fn new(schema: SchemaRef, max_bytes: usize) -> Self {
        Self { schema, dictionaries: HashMap::new(), dictionary_bytes: HashMap::new(), max_bytes }
    }

    /// The memory that decoding will take beyond the message itself.
    pub fn inflated_bytes(&self, header: &[u8], body: &[u8]) -> Result<usize> {
        let batch = batch_of(&parse(header)?)?;
        let buffers = buffers(&batch, body)?;
        if !(0..=MAX_BATCH_ROWS).contains(&batch.length()) {
            fail!(LimitExceeded, "a batch has {} rows, and the limit is {MAX_BATCH_ROWS}", batch.length());
        }
        let lengths = buffers.into_iter().filter(|_| batch.compression().is_some()).filter_map(split_length);
        let bytes = lengths.fold(0_usize, |sum, (length, _)| sum.saturating_add(length.max(0) as usize));
        if bytes > self.max_bytes {
            fail!(
                LimitExceeded,
                limit = "decoded_bytes",
                "a message decompresses to {bytes} bytes, and the limit is {} (limits.decoded_bytes)",
                self.max_bytes
            );
        }
        Ok(bytes)
    }

    /// Returns `None` for a dictionary.
    pub fn decode(&mut self, header: &[u8], body: &Buffer) -> Result<Option<RecordBatch>> {
        let message = parse(header)?;
        let bytes = self.inflated_bytes(header, body)? + body.len();
        let batch = batch_of(&message)?;
        let version = message.version();
        if batch.compression().is_some_and(|compression| compression.codec() == CompressionType::LZ4_FRAME) {
            buffers(&batch, body)?.into_iter().filter_map(split_length).try_for_each(check_lz4_length)?;
        }
        let Some(dictionary) = message.header_as_dictionary_batch() else {
            let read = || read_record_batch(body, batch, self.schema.clone(), &self.dictionaries, None, &version);
            return guarded(|| read().map(Some).map_err(malformed));
        };
        let kept = self.dictionary_bytes.entry(dictionary.id()).or_default();
        *kept = bytes + if dictionary.isDelta() { *kept } else { 0 };
        if self.dictionary_bytes.values().sum::<usize>() > self.max_bytes {
            fail!(
                LimitExceeded,
                limit = "decoded_bytes",
                "the stream's dictionaries take more than {} bytes (limits.decoded_bytes)",
                self.max_bytes
            );
        }
        guarded(|| {
            read_dictionary(body, dictionary, &self.schema, &mut self.dictionaries, &version)
                .map(|()| None)
                .map_err(malformed)
        })
    }
}

/// Arrow inflates an LZ4 frame to its end, whatever length it declared.
fn check_lz4_length((declared, content): (i64, &[u8])) -> Result<()> {
    if declared == UNCOMPRESSED || declared == 0 {
        return Ok(());
    }
    let mut frame = lz4_flex::frame::FrameDecoder::new(content).take(declared.max(0) as u64 + 1);
    if std::io::copy(&mut frame, &mut std::io::sink()).map_err(malformed)? != declared as u64 {
        fail!(MalformedStream, "a compressed buffer does not have the {declared} bytes that it declares");
    }
    Ok(())
}

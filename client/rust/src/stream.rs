use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::writer::{DictionaryTracker, IpcDataGenerator, IpcWriteOptions};
use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::{FlightData, FlightDescriptor, PutResult};
use lakerun_proto::v1::{PutMetadata, Receipt, Seal};
use lakerun_proto::{RUNS_PATH, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::Error;
use crate::connect::Line;
use crate::split::{sliceable, split};

const MESSAGE_BYTES: usize = 8 << 20;

/// One attempt of a stream. Dropping it unsealed fails the attempt, and its rows leave no trace.
pub struct StreamWriter {
    messages: mpsc::Sender<FlightData>,
    replies: Streaming<PutResult>,
    schema: SchemaRef,
    on_wire: SchemaRef,
    dictionaries: DictionaryTracker,
    rows: u64,
    /// A write failed or was cancelled, so some of its rows may be missing.
    broken: bool,
}

impl StreamWriter {
    pub(crate) async fn open(channel: Line, run_id: &str, stream: &str, schema: SchemaRef) -> Result<Self, Error> {
        let on_wire = Arc::new(Schema::new(schema.fields().iter().map(|field| sliceable(field)).collect::<Vec<_>>()));
        let mut dictionaries = DictionaryTracker::new(false);
        let header = IpcDataGenerator::default().schema_to_bytes_with_dictionary_tracker(
            &on_wire,
            &mut dictionaries,
            &IpcWriteOptions::default(),
        );
        let descriptor = FlightDescriptor::new_path(vec![RUNS_PATH.into(), run_id.into(), stream.into()]);
        let first = tokio_stream::once(FlightData::from(header).with_descriptor(descriptor));
        let (messages, rest) = mpsc::channel(1);
        let request = futures::StreamExt::chain(first, ReceiverStream::new(rest));
        let replies = FlightServiceClient::new(channel).do_put(request).await?.into_inner();
        Ok(Self { messages, replies, schema, on_wire, dictionaries, rows: 0, broken: false })
    }

    /// Sends a batch of any size. Waits while the server is behind.
    pub async fn write(&mut self, batch: &RecordBatch) -> Result<(), Error> {
        let was_broken = std::mem::replace(&mut self.broken, true);
        let (sent, wanted) = (batch.schema_ref().fields(), self.schema.fields());
        if !sent.iter().map(|f| (f.name(), f.data_type())).eq(wanted.iter().map(|f| (f.name(), f.data_type()))) {
            return Err(ArrowError::SchemaError(format!("a batch has {sent:?}, and its stream {wanted:?}")).into());
        }
        let exact = arrow::compute::CastOptions { safe: false, ..<_>::default() };
        for piece in split(batch, MESSAGE_BYTES)? {
            let columns = piece.columns().iter().zip(self.on_wire.fields());
            let columns =
                columns.map(|(column, field)| arrow::compute::cast_with_options(column, field.data_type(), &exact));
            let shape = RecordBatchOptions::new().with_row_count(Some(piece.num_rows()));
            let piece =
                RecordBatch::try_new_with_options(self.on_wire.clone(), columns.collect::<Result<_, _>>()?, &shape)?;
            let (dictionaries, rows) = IpcDataGenerator::default().encode(
                &piece,
                &mut self.dictionaries,
                &IpcWriteOptions::default(),
                &mut <_>::default(),
            )?;
            for message in dictionaries.into_iter().chain([rows]) {
                self.send(message.into()).await?;
            }
        }
        self.rows += batch.num_rows() as u64;
        self.broken = was_broken;
        Ok(())
    }

    /// The server says nothing before the seal unless the attempt has failed.
    async fn send(&mut self, message: FlightData) -> Result<(), Error> {
        tokio::select! {
            biased;
            reply = self.replies.message() => reply.map(drop)?,
            Ok(()) = self.messages.send(message) => return Ok(()),
        }
        Err(Error::Protocol("it answered before the seal".into()))
    }

    /// Says that the stream is complete. Once this returns, its rows are durable.
    pub async fn seal(mut self) -> Result<Receipt, Error> {
        if self.broken {
            return Err(
                ArrowError::InvalidArgumentError("a stream cannot be sealed after a failed write".into()).into()
            );
        }
        let seal = PutMetadata { seal: Some(Seal { rows: Some(self.rows) }) };
        self.send(FlightData::new().with_app_metadata(json::to_bytes(&seal))).await?;
        drop(self.messages);
        let reply = self.replies.message().await?.ok_or_else(|| Error::Protocol("it sent no receipt".into()))?;
        json::from_reply(&reply.app_metadata).map_err(|cause| Error::Protocol(cause.to_string()))
    }
}

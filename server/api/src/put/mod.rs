//! `DoPut`: a descriptor, a schema, batches and a seal come in, and a receipt goes out.

mod frames;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use arrow_flight::flight_descriptor::DescriptorType;
use arrow_flight::{FlightData, PutResult};
use bytes::{BufMut, Bytes};
use http_body::Frame as HttpFrame;
use http_body_util::StreamBody;
use hyper::body::Incoming;
use lakerun_proto::v1::PutMetadata;
use lakerun_proto::{RUNS_PATH, json};
use lakerun_runs::{Caller, METRICS, OpenAttempt, Receipt, Runs};
use lakerun_tables::budget::{KIB, Reservation};
use lakerun_tables::cpu::compute;
use lakerun_tables::error::quoted;
use lakerun_tables::{Reason, Result, error, fail};
use prost::Message;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tracing::Instrument;

use self::frames::{Frame, Frames, arrow_buffer};
use crate::call::{Call, refusal};
use crate::calls::Calls;
use crate::ipc::{self, Decoder, malformed};

/// How often an idle stream checks whether it holds memory that others need.
const REST_EVERY: Duration = Duration::from_millis(500);
const MAX_METADATA_BYTES: usize = 64 * KIB;

/// Answers at once. The attempt goes on in a task of its own, which outlives its caller in order to clean up.
pub(crate) fn serve(
    calls: &Calls,
    request: http::Request<Incoming>,
    stop: CancellationToken,
) -> http::Response<tonic::body::Body> {
    let (Call { caller, span }, body) = match Call::open("DoPut", tonic::Request::from_http(request)) {
        Ok(opened) => opened,
        Err(status) => return status.into_http(),
    };
    let (reply, mut replies) = mpsc::unbounded_channel();
    let runs = calls.runs.clone();
    calls.tasks.spawn(async move {
        let mut messages = Messages::new(Frames::new(body, runs.clone()), stop);
        let outcome = async {
            let _ = reply.send(HttpFrame::data(receipt_message(receive(&runs, &caller, &mut messages).await?)));
            messages.expect_end().await
        };
        let outcome = outcome.instrument(span.clone()).await;
        let mut trailers = http::HeaderMap::new();
        let _ = outcome.map_or_else(|error| refusal(&span, error), |()| Status::ok("")).add_header(&mut trailers);
        let _ = reply.send(HttpFrame::trailers(trailers));
    });
    let frames =
        futures::stream::poll_fn(move |context| replies.poll_recv(context).map(|frame| frame.map(Ok::<_, Infallible>)));
    let mut response = http::Response::new(tonic::body::Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(http::header::CONTENT_TYPE, tonic::metadata::GRPC_CONTENT_TYPE);
    response
}

fn receipt_message(receipt: Receipt) -> Bytes {
    let result = PutResult { app_metadata: json::to_bytes(&crate::messages::receipt(receipt)).into() }.encode_to_vec();
    let mut message = vec![0];
    message.put_u32(result.len() as u32);
    message.extend(result);
    message.into()
}

/// A stream's messages. The next one is received while the last is being written.
struct Messages {
    frames: mpsc::Receiver<Result<Frame>>,
    stop: CancellationToken,
    _receiving: AbortOnDropHandle<()>,
}

impl Messages {
    fn new(mut source: Frames, stop: CancellationToken) -> Self {
        let (send, frames) = mpsc::channel(1);
        let receiving = tokio::spawn(async move {
            while let Ok(slot) = send.reserve().await
                && let Some(frame) = source.next().await.transpose()
            {
                let failed = frame.is_err();
                slot.send(frame);
                if failed {
                    break;
                }
            }
        });
        Self { frames, stop, _receiving: AbortOnDropHandle::new(receiving) }
    }

    /// Loses nothing if it is cancelled.
    async fn next(&mut self) -> Result<Option<(FlightData, Reservation)>> {
        let Some(frame) = self.stop.run_until_cancelled(self.frames.recv()).await else {
            fail!(Unavailable, "the server is stopping; send the stream again");
        };
        let Some(Frame { bytes, reserved }) = frame.transpose()? else { return Ok(None) };
        METRICS.received_bytes.add(bytes.len() as u64, &[]);
        Ok(Some((FlightData::decode(bytes).map_err(malformed)?, reserved)))
    }

    async fn expect_end(&mut self) -> Result<()> {
        match self.next().await {
            Ok(Some(_)) => fail!(InvalidRequest, "a message followed the seal; only what came before the seal counts"),
            _ => Ok(()),
        }
    }
}

async fn receive(runs: &Arc<Runs>, caller: &Caller, messages: &mut Messages) -> Result<Receipt> {
    let first = messages.next().await?.ok_or_else(|| error!(InvalidRequest, "the stream has no descriptor"))?;
    let descriptor =
        first.0.flight_descriptor.as_ref().filter(|descriptor| descriptor.r#type() == DescriptorType::Path);
    let (run_id, stream) = match descriptor.map(|descriptor| descriptor.path.as_slice()) {
        Some([root, run_id, stream]) if root == RUNS_PATH => (run_id, stream),
        _ => fail!(InvalidRequest, "the descriptor must be the path [\"{RUNS_PATH}\", run_id, stream]"),
    };
    let subject = format!("stream {}", quoted(stream));
    let mut attempt = runs.start_attempt(caller, run_id, stream).await.map_err(|error| error.about(&subject))?;
    match feed(runs, &mut attempt, first, messages).await {
        Ok(receipt) => Ok(receipt),
        Err(error) => Err(attempt.fail(error).await.about(subject)),
    }
}

async fn feed(
    runs: &Runs,
    attempt: &mut OpenAttempt,
    first: (FlightData, Reservation),
    messages: &mut Messages,
) -> Result<Receipt> {
    let (mut decoder, mut message) = (None::<Decoder>, first);
    loop {
        let (FlightData { data_header: header, data_body: body, app_metadata, .. }, reserved) = message;
        let seal = seal_in(app_metadata)?;
        match decoder.take() {
            idle if header.is_empty() && body.is_empty() => decoder = idle,
            None => {
                let schema = ipc::schema(&header)?;
                drop((header, body, reserved));
                attempt.set_schema(&schema).await?;
                decoder = Some(Decoder::new(schema.into(), runs.limits().decoded_bytes));
            }
            Some(mut busy) => {
                let _inflated = runs.budget().decoded.reserve(busy.inflated_bytes(&header, &body)?).await;
                let (busy, batch) =
                    compute(move || busy.decode(&header, &arrow_buffer(body)).map(|batch| (busy, batch))).await?;
                decoder = Some(busy);
                if let Some(batch) = batch {
                    attempt.write(batch).await?;
                }
                drop(reserved);
            }
        }
        match seal {
            Some(_) if decoder.is_none() => fail!(MalformedStream, "the seal came before any schema"),
            Some(rows) => return attempt.seal(rows).await,
            None => message = next_or_rest(attempt, messages).await?,
        }
    }
}

async fn next_or_rest(attempt: &mut OpenAttempt, messages: &mut Messages) -> Result<(FlightData, Reservation)> {
    loop {
        match tokio::time::timeout(REST_EVERY, messages.next()).await {
            Ok(next) => return next?.ok_or_else(|| error!(MissingSeal, "the stream ended without a seal")),
            Err(_) => attempt.rest().await?,
        }
    }
}

/// The row count of the seal in a message's metadata.
fn seal_in(metadata: Bytes) -> Result<Option<u64>> {
    if metadata.len() > MAX_METADATA_BYTES {
        fail!(LimitExceeded, "app_metadata has {} bytes, and the limit is {MAX_METADATA_BYTES}", metadata.len());
    }
    if metadata.is_empty() {
        return Ok(None);
    }
    let parsed = json::from_bytes::<PutMetadata>(&metadata);
    let seal = parsed.map_err(|cause| Reason::InvalidRequest.because(cause).about("app_metadata"))?.seal;
    seal.map(|seal| seal.rows.ok_or_else(|| error!(InvalidRequest, "a seal must give rows"))).transpose()
}

//! Kafka as a pipe's source, with a lane for each partition. Its client is C, so only a build with the feature `kafka`
//! has it.

#[cfg(not(feature = "kafka"))]
mod absent;
#[cfg(feature = "kafka")]
mod client;
#[cfg(feature = "kafka")]
mod decoding;
#[cfg(feature = "kafka")]
mod feeding;
#[cfg(feature = "kafka")]
mod reader;
#[cfg_attr(not(feature = "kafka"), expect(dead_code, reason = "every build reads the same configuration"))]
mod source;

#[cfg(not(feature = "kafka"))]
pub(crate) use self::absent::{check, consume};
pub use self::source::KafkaSource;
#[cfg(feature = "kafka")]
pub(crate) use self::{client::check, feeding::consume};

//! Committing a run.
//!
//! [`decide`] and [`conflict`] say what to do next, from what has been read. [`driver`] does the reading and writing.
//! [`committer`] is its short way for plain appends, which commits many at once.
//! [`joint`] drives the runs of several tables in step.

mod calls;
mod committer;
mod conflict;
mod decide;
mod driver;
mod joint;
mod review;
mod rewrite;
mod send;
mod several;
#[cfg(test)]
mod tests;
mod turn;

pub use self::calls::{OUTDATES, may_have_landed};
pub(crate) use self::decide::Purpose;
pub use self::several::{Committed, MAX_JOINT_RUNS};

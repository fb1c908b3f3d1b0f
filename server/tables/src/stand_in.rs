//! Where a simulation takes the place of the network and the thread pools, so that it decides the order of events.

use std::cell::RefCell;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;
use tokio::runtime::Handle;

/// What one server reaches over the network.
#[async_trait]
pub trait StandIn: Send + Sync {
    /// Serves every location that is not on local disk.
    fn bucket(&self) -> Arc<dyn object_store::ObjectStore>;

    /// A REST catalog's status and reply to a GET, or with a `body` to a POST. `None` if no answer came.
    async fn catalog(&self, url: &str, body: Option<&Value>) -> Option<(u16, Value)>;
}

thread_local! {
    static HELPER: RefCell<Option<Handle>> = const { RefCell::new(None) };
}

/// From now on, work that this thread gives to [`crate::cpu`] runs on `helper` while the thread stands still.
pub fn work_in_step(helper: Handle) {
    HELPER.set(Some(helper));
}

pub(crate) fn helper() -> Option<Handle> {
    HELPER.with_borrow(Clone::clone)
}

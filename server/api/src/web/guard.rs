//! Who may use the HTTP port, and how much of it.

use std::net::IpAddr;
use std::time::Duration;

use axum::body::Body;
use http::header;
use http::request::Parts;
use http_body_util::BodyExt;
use lakerun_base::budget::{Loan, MIB};
use lakerun_base::{Error, Result, error, fail};
use lakerun_runs::Caller;

use crate::access::Access;
use crate::server::Server;

const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// A body takes about so many times its size once it is parsed.
pub(super) const EXPANSION: usize = 8;

/// How a request has come.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub is_encrypted: bool,
    pub is_local: bool,
    /// The operator has opened the service to everyone.
    pub is_open: bool,
}

/// Another site could point its own name at this machine, and its pages would then count as ours.
fn names_this_machine(request: &Parts) -> bool {
    let named = request.headers.get(header::HOST).and_then(|host| host.to_str().ok()?.parse().ok());
    named.or(request.uri.authority().cloned()).is_some_and(|named: http::uri::Authority| {
        named.host().eq_ignore_ascii_case("localhost")
            || named.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

pub(super) fn check_route(access: &Access, request: &Parts) -> Result<()> {
    let route: Route = *request.extensions.get().ok_or_else(|| Error::internal("a request has no route"))?;
    if access.tls.is_some() && !route.is_encrypted {
        fail!(NotPermitted, "this server has TLS, so it answers at https:// on the same port");
    }
    let is_own_user = route.is_local && names_this_machine(request);
    if !(access.authenticates() || route.is_open || is_own_user) {
        fail!(NotPermitted, "with no authentication, this port answers only on localhost");
    }
    Ok(())
}

/// For the calls of programs. A page of any site can make a browser post here, with the user's certificate or from the
/// user's machine, and the browser then says so.
pub(super) fn check_program(server: &Server, request: &Parts) -> Result<()> {
    check_route(&server.access, request)?;
    let is_of_a_page = request.headers.get("sec-fetch-site").is_some_and(|site| site != "none");
    if is_of_a_page || request.headers.contains_key(header::ORIGIN) {
        fail!(NotPermitted, "a web page cannot make this request");
    }
    if server.calls.draining.is_cancelled() {
        fail!(Unavailable, "the server is stopping");
    }
    Ok(())
}

pub(super) async fn identify_program(server: &Server, request: &Parts) -> Result<Caller> {
    check_program(server, request)?;
    Ok(server.access.identify(request).await?.0)
}

/// The whole body, with the part of the budget that it needs.
pub(super) async fn read_body(server: &Server, mut body: Body, most_bytes: usize) -> Result<(Vec<u8>, Loan)> {
    let mut loan = Loan::new(server.calls.runs.budget().clone());
    let mut content = Vec::new();
    let read = async {
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|cause| error!(InvalidRequest, "the body was cut off: {cause}"))?;
            content.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            if content.len() > most_bytes {
                fail!(LimitExceeded, "the body has over {most_bytes} bytes");
            }
            if !loan.try_resize((content.len() * EXPANSION).saturating_sub(MIB)) {
                fail!(Unavailable, "the server has no memory for the body now; try again, or raise --memory");
            }
        }
        Ok::<_, Error>(())
    };
    let too_slow = |_| error!(InvalidRequest, "the body took over {} s to arrive", BODY_TIMEOUT.as_secs());
    tokio::time::timeout(BODY_TIMEOUT, read).await.map_err(too_slow)??;
    Ok((content, loan))
}

//! Where each server records the other end of a request's socket.

use std::net::{IpAddr, SocketAddr};

use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
use http::Extensions;

use super::request::RequestHead;
use crate::http::ClientAddress;

/// Uses the address to limit by, unless the request has none.
#[inline(always)]
pub(super) fn with_client<T>(
    clients: &ClientAddress,
    request: RequestHead,
    then: impl Fn(IpAddr) -> T,
) -> Option<T> {
    // On its own branch this stays in registers; copying an `IpAddr` stalls the CPU.
    if clients.trusts_no_proxy()
        && let Some(ConnectInfo(SocketAddr::V4(peer))) = request.extensions.get()
    {
        return Some(then((*peer.ip()).into()));
    }
    find_client(clients, request).map(then)
}

fn find_client(clients: &ClientAddress, request: RequestHead) -> Option<IpAddr> {
    clients
        .find_lazily(|| find_peer(request.extensions), |name| request.headers.get_all(name).iter())
}

fn find_peer(extensions: &Extensions) -> Option<IpAddr> {
    let peer = (extensions.get().map(|ConnectInfo(peer)| peer))
        .or_else(|| extensions.get())
        .or_else(|| extensions.get().map(|MockConnectInfo(peer)| peer))
        .map(SocketAddr::ip);
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| find_tonic_peer(extensions).as_ref().map(SocketAddr::ip));
    peer
}

#[cfg(feature = "tonic")]
fn find_tonic_peer(extensions: &Extensions) -> Option<SocketAddr> {
    match extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        Some(tcp) => tcp.remote_addr,
        // Behind the server's own TLS acceptor, the peer is in a type that exists only if the
        // server has turned on tonic's TLS. tonic itself knows whether it has.
        None => {
            tonic::Request::from_parts(Default::default(), extensions.clone(), ()).remote_addr()
        }
    }
}

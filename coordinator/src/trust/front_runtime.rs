//! Serves handshakes and users on threads of their own. Otherwise each step of a command would wait its turn behind
//! the tasks of thousands of nodes.

use std::io;

use mpictl_common::task;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;
use tonic::service::Routes;

use super::{Trust, TrustError};

/// A runtime that may be dropped inside another.
struct FrontRuntime(Option<Runtime>);

impl Drop for FrontRuntime {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Trust {
    /// Does what [`Self::serve`] does, but only nodes' connections run on the caller's runtime.
    pub async fn serve_in_front(
        &self,
        listener: TcpListener,
        routes: Routes,
    ) -> io::Result<TrustError> {
        let (trust, nodes, (failed, failure)) =
            (self.clone(), Handle::current(), oneshot::channel());
        let front = FrontRuntime(Some(
            Builder::new_multi_thread().thread_name("front").enable_all().build()?,
        ));
        {
            let _inside = front.0.as_ref().map(Runtime::enter);
            let listener = TcpListener::from_std(listener.into_std()?)?;
            task::spawn(async move {
                drop(failed.send(trust.accept(listener, routes, Some(nodes)).await))
            });
        }
        failure.await.map_err(io::Error::other)
    }
}

/// Has the current runtime poll a socket, in place of the one that accepted it.
pub(super) fn take_over(socket: &mut TcpStream) -> io::Result<()> {
    *socket = TcpStream::from_std(SockRef::from(&*socket).try_clone()?.into())?;
    Ok(())
}

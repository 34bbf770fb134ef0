//! Cuts a list of any length into messages of a bounded size.

use futures_util::stream;
use mpictl_common::transport::MAX_MESSAGE_BYTES;
use prost::Message;
use tonic::codegen::BoxStream;

/// A page ends with the item that takes it past this size. A client waits 15 s for each page, so
/// they are small enough for a slow link.
const PAGE_BYTES: usize = 256 << 10;
/// What an item takes in a message besides its own encoding, at most.
const ITEM_OVERHEAD: usize = 8;

/// Streams `items` in order, as pages that `wrap` makes. An empty list gives one empty page.
pub fn stream<T: Message + 'static, P: Send + 'static>(
    items: Vec<T>,
    mut wrap: impl FnMut(Vec<T>) -> P + Send + 'static,
) -> BoxStream<P> {
    let (mut items, mut is_first) = (items.into_iter(), true);
    let pages = std::iter::from_fn(move || {
        let (mut page, mut bytes) = (Vec::new(), 0);
        while bytes < PAGE_BYTES
            && let Some(item) = items.next()
        {
            bytes += item.encoded_len() + ITEM_OVERHEAD;
            page.push(item);
        }
        (std::mem::take(&mut is_first) || !page.is_empty()).then(|| Ok(wrap(page)))
    });
    Box::pin(stream::iter(pages))
}

/// Keeps as many of the first items as a client accepts in one message. This is for clients that
/// know no pages.
pub fn as_many_as_fit<T: Message>(mut items: Vec<T>) -> Vec<T> {
    let mut bytes = PAGE_BYTES;
    items.retain(|item| {
        bytes += item.encoded_len() + ITEM_OVERHEAD;
        bytes <= MAX_MESSAGE_BYTES
    });
    items
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use futures_util::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn pages_hold_every_item_and_one_message_holds_what_fits() {
        let items = vec![Bytes::from(vec![0; 100 << 10]); 700];
        let counts = |items| stream(items, |page: Vec<Bytes>| page.len()).try_collect::<Vec<_>>();
        assert_eq!(counts(items.clone()).await.unwrap(), [vec![3; 233], vec![1]].concat());
        assert_eq!(counts(Vec::new()).await.unwrap(), [0]);
        assert_eq!(as_many_as_fit(items).len(), 652);
    }
}

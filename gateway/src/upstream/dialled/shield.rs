//! Triton can die of SIGSEGV when an inference is cancelled just as its reply is ready. So a call
//! that nobody waits for any more is left to end by itself.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::{Stream, StreamExt, future::BoxFuture, stream::BoxStream};
use tokio::{runtime::Handle, sync::Semaphore, time::timeout};

/// A call that has been stuck for this long is unlikely to end at the very moment of its reset.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Replies may go on for ever, so a stream is reset sooner. Most have ended by then.
const LONGEST_LINGERING: Duration = Duration::from_secs(1);
const MAX_ABANDONED: usize = 1024;

/// One server's abandoned calls.
#[derive(Clone)]
pub struct Shield(Arc<Semaphore>);

pub struct Shielded<'a, T: 'static> {
    shield: &'a Shield,
    /// `None` once it has ended.
    call: Option<BoxFuture<'static, T>>,
}

struct Lingering<T: 'static> {
    shield: Shield,
    /// `None` once they have ended.
    replies: Option<BoxStream<'static, T>>,
}

impl Default for Shield {
    fn default() -> Self {
        Shield(Arc::new(Semaphore::new(MAX_ABANDONED)))
    }
}

impl Shield {
    pub fn around<T>(&self, call: impl Future<Output = T> + Send + 'static) -> Shielded<'_, T> {
        Shielded { shield: self, call: Some(Box::pin(call)) }
    }

    pub fn around_replies<T: 'static>(
        self,
        replies: BoxStream<'static, T>,
    ) -> BoxStream<'static, T> {
        Lingering { shield: self, replies: Some(replies) }.boxed()
    }

    fn let_end<T>(&self, patience: Duration, call: impl Future<Output = T> + Send + 'static) {
        if let (Ok(place), Ok(runtime)) =
            (self.0.clone().try_acquire_owned(), Handle::try_current())
        {
            runtime.spawn(async move {
                let _place = place;
                let _ = timeout(patience, call).await;
            });
        }
    }
}

impl<T> Future for Shielded<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<T> {
        let result = ready!(self.call.as_mut().expect("it has not ended").as_mut().poll(cx));
        self.call = None;
        Poll::Ready(result)
    }
}

impl<T> Drop for Shielded<'_, T> {
    fn drop(&mut self) {
        if let Some(call) = self.call.take() {
            self.shield.let_end(LONGEST_WAIT, call);
        }
    }
}

impl<T> Stream for Lingering<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<T>> {
        let Some(replies) = &mut self.replies else { return Poll::Ready(None) };
        let reply = ready!(replies.poll_next_unpin(cx));
        self.replies.take_if(|_| reply.is_none());
        Poll::Ready(reply)
    }
}

impl<T> Drop for Lingering<T> {
    fn drop(&mut self) {
        if let Some(replies) = self.replies.take() {
            self.shield.let_end(LONGEST_LINGERING, replies.count());
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{sync::oneshot, time::sleep};

    use super::*;

    /// Whether a call of this length runs to its end, though its caller leaves after a second.
    async fn ends(shield: &Shield, length: Duration) -> bool {
        let (end, ended) = oneshot::channel();
        let call = shield.around(async move {
            sleep(length).await;
            end.send(())
        });
        assert!(timeout(Duration::from_secs(1), call).await.is_err());
        ended.await.is_ok()
    }

    #[tokio::test(start_paused = true)]
    async fn abandoned_replies_are_read_for_a_moment() {
        for (length, does_end) in [(LONGEST_LINGERING / 2, true), (2 * LONGEST_LINGERING, false)] {
            let (end, ended) = oneshot::channel();
            let last = futures_util::stream::once(async move {
                sleep(length).await;
                end.send(())
            });
            drop(Shield::default().around_replies(last.boxed()));
            assert_eq!(ended.await.is_ok(), does_end);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_abandoned_call_runs_on_within_the_limits() {
        let shield = Shield::default();
        assert!(ends(&shield, LONGEST_WAIT).await);
        assert!(!ends(&shield, 2 * LONGEST_WAIT).await);
        (0..MAX_ABANDONED).for_each(|_| drop(shield.around(std::future::pending::<()>())));
        assert!(!ends(&shield, LONGEST_WAIT / 2).await);
    }
}

use std::time::Duration;

use crate::Error;

/// How a call is repeated after a passing failure. Each wait is twice the last, with jitter.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub retries: u32,
    pub first_wait: Duration,
    pub longest_wait: Duration,
}

impl Default for Retry {
    /// Outlasts a server's restart: about half a minute in all.
    fn default() -> Self {
        Self { retries: 12, first_wait: Duration::from_millis(100), longest_wait: Duration::from_secs(5) }
    }
}

impl Retry {
    pub(crate) async fn run<T, F: Future<Output = Result<T, Error>>>(&self, once: impl Fn() -> F) -> Result<T, Error> {
        let mut wait = self.first_wait;
        for _ in 0..self.retries {
            match once().await {
                Err(error) if error.is_retryable() => {
                    tokio::time::sleep(wait.mul_f64(rand::random_range(0.5..=1.0))).await
                }
                outcome => return outcome,
            }
            wait = wait.saturating_mul(2).min(self.longest_wait);
        }
        once().await
    }
}

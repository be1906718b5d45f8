//! The open queries of a coordinator, for one thread that waits for any of them.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use plancast::{Outcomes, Query};

use crate::lock;

/// Python's number for a query.
pub type Ticket = u64;

#[derive(Default)]
pub struct Queries {
    open: Mutex<HashMap<Ticket, Open>>,
    news: Arc<News>,
}

enum Open {
    Running(Query, Waker),
    Ended(plancast::Result<Outcomes>),
}

/// The tickets of the queries that may have ended. `None` stands for a call of `interrupt`.
#[derive(Default)]
struct News {
    tickets: Mutex<Vec<Option<Ticket>>>,
    arrived: Condvar,
}

impl News {
    fn add(&self, ticket: Option<Ticket>) {
        lock(&self.tickets).push(ticket);
        self.arrived.notify_one();
    }
}

struct TicketWaker(Ticket, Arc<News>);

impl Wake for TicketWaker {
    fn wake(self: Arc<Self>) {
        self.1.add(Some(self.0));
    }
}

impl Queries {
    pub fn add(&self, ticket: Ticket, query: Query) {
        let waker = Waker::from(Arc::new(TicketWaker(ticket, Arc::clone(&self.news))));
        lock(&self.open).insert(ticket, Open::Running(query, waker));
        if self.poll(ticket) {
            self.news.add(Some(ticket));
        }
    }

    /// Sleeps until queries have ended, and returns their results. After `interrupt` there may be none.
    pub fn wait(&self) -> Vec<(Ticket, plancast::Result<Outcomes>)> {
        loop {
            let news = self
                .news
                .arrived
                .wait_while(lock(&self.news.tickets), |it| it.is_empty());
            let news = std::mem::take(&mut *news.unwrap_or_else(PoisonError::into_inner));

            let ended: Vec<_> = news.iter().filter_map(|it| self.take((*it)?)).collect();
            if !ended.is_empty() || news.contains(&None) {
                return ended;
            }
        }
    }

    /// Ends the present or the next `wait`.
    pub fn interrupt(&self) {
        self.news.add(None);
    }

    pub fn cancel_all(&self) {
        lock(&self.open).clear();
    }

    /// Returns whether the query has ended. If not, its end will be news.
    fn poll(&self, ticket: Ticket) -> bool {
        let mut open = lock(&self.open);
        let Some(state) = open.get_mut(&ticket) else {
            return false;
        };
        if let Open::Running(query, waker) = state
            && let Poll::Ready(result) = Pin::new(query).poll(&mut Context::from_waker(waker))
        {
            *state = Open::Ended(result);
        }
        matches!(state, Open::Ended(_))
    }

    fn take(&self, ticket: Ticket) -> Option<(Ticket, plancast::Result<Outcomes>)> {
        if self.poll(ticket)
            && let Some(Open::Ended(result)) = lock(&self.open).remove(&ticket)
        {
            return Some((ticket, result));
        }
        None
    }
}

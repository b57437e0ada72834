//! Several kinds of message on one queue.

mod dispatch;
mod pattern;
mod selector;

use std::fmt;

use tower::{BoxError, Layer, Service};

pub(crate) use self::selector::Selector;
use self::selector::Subject;
use super::function::{Inner, erase};
use super::{FromMessage, Handler, HandlerService, Message, Needs};
use crate::model::Policy;

/// Gives each kind of message on one queue its own handler, retries, delays, timeout and layers.
///
/// The first route that matches wins. A message that matches none goes to the
/// [`fallback`](Self::fallback), or without one is parked as [`Unrouted`](crate::Reason::Unrouted).
///
/// ```
/// use dlx_retry::{Exchange, Queue, Router, dead_letter};
///
/// #[dead_letter(backoff = "5s,30s,5m")]
/// async fn created(order: String) -> anyhow::Result<()> { Ok(()) }
///
/// #[dead_letter(backoff = "1m", retries = 10, timeout = "20s")]
/// async fn paid(order: String) -> anyhow::Result<()> { Ok(()) }
///
/// let consumer = Router::new()
///     .route("order.created", created::route())
///     .route("order.*.paid", paid::route())
///     .on(Queue::new("orders").bind(Exchange::topic("events"), "order.#"));
/// ```
///
/// A pattern is words between dots, as on a topic exchange: `*` stands for one word, and `#` for
/// any number of them. It is also the route's name on parked copies, in the metrics and in `dlx`.
/// Routes don't bind the queue to anything.
#[must_use = "a router does nothing until it is put `on` a queue"]
pub struct Router {
    subject: Subject,
    routes: Vec<(String, Route<Inner>)>,
    fallback: Option<Route<Inner>>,
}

/// A handler with its policy and layers, for a [`Router`].
///
/// `#[dead_letter]` makes one with `handler::route()`. This does the same without the macro:
///
/// ```
/// use dlx_retry::{Policy, Route};
/// use tower::limit::ConcurrencyLimitLayer;
///
/// async fn refund(order: String) -> anyhow::Result<()> { Ok(()) }
///
/// let route = Route::new(Policy::default().retries(10), refund).layer(ConcurrencyLimitLayer::new(2));
/// ```
#[must_use = "a route does nothing until it is given to a `Router`"]
pub struct Route<S = HandlerService> {
    pub(crate) service: S,
    pub(crate) settings: RouteSettings,
}

/// What is known of one handler. A consumer with no router has one of these, with no name.
#[derive(Clone, Debug)]
pub(crate) struct RouteSettings {
    pub(crate) name: Option<String>,
    /// Its name on parked copies.
    pub(crate) handler: &'static str,
    pub(crate) policy: Policy,
    pub(crate) needs: Needs,
}

impl Router {
    /// Routes by the routing key that the message was published with.
    pub fn new() -> Self {
        Self::by(Subject::RoutingKey)
    }

    /// Routes by the `type` property. A message that has none matches no pattern.
    pub fn by_type() -> Self {
        Self::by(Subject::Type)
    }

    /// Routes by this header, whose value is text, a whole number or a boolean. A message that
    /// lacks it matches no pattern.
    pub fn by_header(name: impl Into<String>) -> Self {
        Self::by(Subject::Header(name.into()))
    }

    /// Adds a route after the others. One that can never match is an error at start-up.
    pub fn route<S>(mut self, pattern: impl Into<String>, route: Route<S>) -> Self
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        self.routes.push((pattern.into(), route.erased()));
        self
    }

    /// Sets the route for messages that match no pattern. Its name is `fallback`.
    pub fn fallback<S>(mut self, route: Route<S>) -> Self
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        self.fallback = Some(route.erased());
        self
    }

    /// The selector's numbers are places in the list of settings.
    pub(crate) fn into_parts(self) -> (Selector, Vec<RouteSettings>, HandlerService) {
        let patterns = self.routes.iter().map(|(pattern, _)| pattern.as_str());
        let selector = Selector::new(self.subject, patterns, self.fallback.is_some());
        let fallback = self.fallback.map(|route| ("fallback".into(), route));
        let (settings, services) = (self.routes.into_iter().chain(fallback))
            .map(|(name, mut route)| {
                route.settings.name = Some(name);
                (route.settings, route.service)
            })
            .unzip();
        (selector, settings, dispatch::service(services))
    }

    fn by(subject: Subject) -> Self {
        Self {
            subject,
            routes: Vec::new(),
            fallback: None,
        }
    }
}

impl Default for Router {
    fn default() -> Self {
        Self::new()
    }
}

impl Route {
    /// Runs `handler` under this policy.
    pub fn new<Arguments, H: Handler<Arguments>>(policy: Policy, handler: H) -> Self {
        Self {
            service: HandlerService::new(handler),
            settings: RouteSettings {
                needs: Needs::of_handler::<Arguments, H>(),
                ..RouteSettings::new(std::any::type_name::<H>(), policy)
            },
        }
    }
}

impl<S> Route<S> {
    /// Wraps this route's handler, and the layers added so far, in a tower layer. The layers of the
    /// [`Consumer`](crate::Consumer) go around those of every route.
    ///
    /// While a layer isn't ready, the route's messages wait for it and their timeout doesn't run.
    pub fn layer<L: Layer<S>>(self, layer: L) -> Route<L::Service> {
        Route {
            service: layer.layer(self.service),
            settings: self.settings,
        }
    }

    /// Replaces the policy.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.settings.policy = policy;
        self
    }

    /// See [`Consumer::named`](crate::Consumer::named).
    pub fn named(mut self, handler: &'static str) -> Self {
        self.settings.handler = handler;
        self
    }

    /// See [`Consumer::requires`](crate::Consumer::requires).
    pub fn requires<T: FromMessage>(mut self) -> Self {
        self.settings.needs.add::<T>();
        self
    }

    fn erased(self) -> Route<Inner>
    where
        S: Service<Message, Error: Into<BoxError>, Future: Send> + Send + 'static,
    {
        self.layer(tower::layer::layer_fn(erase))
    }
}

impl RouteSettings {
    pub(crate) fn new(handler: &'static str, policy: Policy) -> Self {
        Self {
            name: None,
            handler,
            policy,
            needs: Needs::default(),
        }
    }

    /// `None` unless the handler takes a `Batch`.
    pub(crate) fn batch_size(&self) -> Option<usize> {
        (self.needs.takes_batch).then(|| self.policy.batch_size())
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Router")
            .field("by", &self.subject)
            .field("routes", &self.routes)
            .field("fallback", &self.fallback)
            .finish()
    }
}

impl<S> fmt::Debug for Route<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route")
            .field("handler", &self.settings.handler)
            .field("policy", &self.settings.policy)
            .finish_non_exhaustive()
    }
}

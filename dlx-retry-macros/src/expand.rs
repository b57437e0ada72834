//! The type that goes beside the function.

use std::time::Duration;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{ReturnType, Type};

use crate::function::Function;
use crate::settings::Settings;

pub(crate) fn companion(function: &Function, settings: &Settings) -> TokenStream {
    let mut output = companion_with(function, policy(settings), route(function));
    output.extend(batch_checks(function, settings));
    output
}

/// The error, and a type that keeps the function's users compiling.
pub(crate) fn fallback(function: &Function, error: syn::Error) -> TokenStream {
    let never = quote!(::core::unreachable!());
    let mut output = error.into_compile_error();
    output.extend(companion_with(function, never.clone(), never));
    output
}

fn companion_with(function: &Function, policy: TokenStream, route: TokenStream) -> TokenStream {
    let visibility = &function.visibility;
    let name = &function.signature.ident;
    let queue = local("queue");
    let doc = format!("Runs the function `{name}` on a queue, with retries and a parking lot.");
    quote! {
        #[doc = #doc]
        #[allow(non_camel_case_types, dead_code)]
        #[derive(::core::fmt::Debug)]
        #visibility enum #name {}

        #[allow(dead_code)]
        impl #name {
            /// The settings in the `#[dead_letter]` attribute.
            #visibility fn policy() -> ::dlx_retry::Policy {
                #policy
            }

            /// A consumer that runs the function on each message of this queue.
            #visibility fn on(#queue: impl ::core::convert::Into<::dlx_retry::Queue>) -> ::dlx_retry::Consumer {
                Self::route().on(#queue)
            }

            /// The function and its settings, as a route of a `Router`.
            #visibility fn route() -> ::dlx_retry::Route {
                #route
            }
        }
    }
}

/// Passing the function itself would report every mistake as "not a `Handler`". Doing the same
/// work step by step puts each error on the argument or return type that caused it.
fn route(function: &Function) -> TokenStream {
    let name = &function.signature.ident;
    let message = local("message");
    let arguments = function
        .argument_types()
        .map(|ty| quote_spanned!(ty.span()=> #message.extract::<#ty>()?));
    let requirements = function
        .argument_types()
        .map(|ty| quote_spanned!(ty.span()=> .requires::<#ty>()));
    let values: Vec<_> = (0..function.signature.inputs.len())
        .map(|index| local(&format!("argument{index}")))
        .collect();
    let returned = match &function.signature.output {
        ReturnType::Type(_, ty) => ty.span(),
        ReturnType::Default => name.span(),
    };
    let result = Ident::new("__result", returned);
    let conversion = quote_spanned!(returned=> ::dlx_retry::HandlerResult::into_result(#result));
    let label = name.unraw().to_string();
    quote! {
        ::dlx_retry::Route::new(Self::policy(), |#message: ::dlx_retry::Message| async move {
            #(let #values = #arguments;)*
            let #result = #name(#(#values),*).await;
            #conversion
        })
        .named(::core::concat!(::core::module_path!(), "::", #label))
        #(#requirements)*
    }
}

/// Only the compiler can see through an alias, so it is asked which arguments are batches.
fn batch_checks(function: &Function, settings: &Settings) -> TokenStream {
    let is = |what: TokenStream, ty: &Type| quote_spanned!(ty.span()=> <__Argument<#ty>>::#what);
    let batches = function.argument_types().map(|ty| is(quote!(IS_BATCH), ty));
    let takes_batch = quote!((false #(|| #batches)*));
    let mut checks = TokenStream::new();
    if let Some(key) = settings.batch_key {
        checks.extend(quote_spanned! {key=>
            const _: () = ::core::assert!(
                #takes_batch,
                "`batch` and `linger` are for a handler that takes a `Batch<T>`, such as `Batch<Json<Row>>`"
            );
        });
    }
    if function.signature.inputs.len() > 1 {
        let mut has_had_batch = quote!(false);
        for ty in function.argument_types() {
            let (is_shared, is_batch) = (is(quote!(IS_SHARED), ty), is(quote!(IS_BATCH), ty));
            checks.extend(quote_spanned! {ty.span()=>
                const _: () = ::core::assert!(
                    #is_shared || !#takes_batch || (#is_batch && !(#has_had_batch)),
                    "beside a `Batch`, a handler can take only what all its items share; put this inside the batch, as in `Batch<(Message, Json<T>)>`"
                );
            });
            has_had_batch.extend(quote!(|| #is_batch));
        }
    }
    if checks.is_empty() {
        return checks;
    }
    // A type that is no extractor has its error already, so the trait gives it harmless answers.
    quote! {
        #[allow(dead_code, unused_parens)]
        const _: () = {
            struct __Argument<T>(T);
            impl<T: ::dlx_retry::FromMessage> __Argument<T> {
                const IS_BATCH: bool = T::IS_BATCH;
                const IS_SHARED: bool = T::IS_SHARED;
            }
            trait __NoExtractor {
                const IS_BATCH: bool = false;
                const IS_SHARED: bool = true;
            }
            impl<T> __NoExtractor for __Argument<T> {}
            #checks
        };
    }
}

/// A variable that cannot shadow a handler of the same name.
fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

fn policy(settings: &Settings) -> TokenStream {
    let mut policy = quote!(<::dlx_retry::Policy as ::core::default::Default>::default());
    if let Some(backoff) = &settings.backoff {
        let delays = backoff.delays.iter().map(duration);
        policy.extend(quote!(.backoff(::dlx_retry::Backoff::new([#(#delays),*]))));
    }
    policy.extend(settings.retries.map(|retries| quote!(.retries(#retries))));
    policy.extend(settings.jitter.map(|jitter| quote!(.jitter(#jitter))));
    policy.extend(
        settings
            .timeout
            .as_ref()
            .map(duration)
            .map(|timeout| quote!(.timeout(#timeout))),
    );
    policy.extend(settings.crashes.map(|crashes| quote!(.crashes(#crashes))));
    policy.extend(settings.batch.map(|size| quote!(.batch(#size))));
    let linger = settings.linger.as_ref().map(duration);
    policy.extend(linger.map(|linger| quote!(.linger(#linger))));
    policy
}

fn duration(duration: &Duration) -> TokenStream {
    let millis = duration.as_millis() as u64;
    quote!(::core::time::Duration::from_millis(#millis))
}

//! The type that goes beside the function.

use std::time::Duration;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::ReturnType;
use syn::ext::IdentExt;
use syn::spanned::Spanned;

use crate::function::Function;
use crate::settings::Settings;

pub(crate) fn companion(function: &Function, settings: &Settings) -> TokenStream {
    companion_with(function, policy(settings), consumer(function))
}

/// The error, and a type that keeps the function's users compiling.
pub(crate) fn fallback(function: &Function, error: syn::Error) -> TokenStream {
    let never = quote!(::core::unreachable!());
    let queue = local("queue");
    let mut output = error.into_compile_error();
    output.extend(companion_with(
        function,
        never.clone(),
        quote!(let _ = #queue; #never),
    ));
    output
}

fn companion_with(function: &Function, policy: TokenStream, consumer: TokenStream) -> TokenStream {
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
                #consumer
            }
        }
    }
}

/// Passing the function itself would report every mistake as "not a `Handler`". Doing the same
/// work step by step puts each error on the argument or return type that caused it.
fn consumer(function: &Function) -> TokenStream {
    let name = &function.signature.ident;
    let (queue, message) = (local("queue"), local("message"));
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
        ::dlx_retry::Consumer::new(#queue, Self::policy(), |#message: ::dlx_retry::Message| async move {
            #(let #values = #arguments;)*
            let #result = #name(#(#values),*).await;
            #conversion
        })
        .named(::core::concat!(::core::module_path!(), "::", #label))
        #(#requirements)*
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
    policy
}

fn duration(duration: &Duration) -> TokenStream {
    let millis = duration.as_millis() as u64;
    quote!(::core::time::Duration::from_millis(#millis))
}

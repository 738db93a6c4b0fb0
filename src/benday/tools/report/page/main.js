// Draws the page, and ties its controls to the state.

for (const id of ["search", "filter", "order"]) {
  byId(id).addEventListener("input", ({ target }) => choose({ [id]: target.value }));
  watch([id], () => {
    // Setting a field to the text that it has would move its caret.
    if (byId(id).value !== state[id]) byId(id).value = state[id];
  });
}

function startSearch() {
  byId("answer-section").scrollIntoView();
  byId("search").focus({ preventScroll: true });
  byId("search").select();
}
byId("find").addEventListener("click", startSearch);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === byId("search") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  startSearch();
});

showHeader();
showTime();
showMemory();
showFates();
watch(["search", "filter", "order", "kind", "phase", "buffer"], showKernels);
watch(["kernel"], showChosenKernel);
addEventListener("popstate", restore);
restore();

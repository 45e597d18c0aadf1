// Returns [name, foreground RGB, background RGB, minimum WCAG contrast ratio] for every visible text and checkbox.
() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    function compositeColor(element, color) {
        const layers = [color];
        for (; element; element = element.parentElement) layers.unshift(getComputedStyle(element).backgroundColor);
        for (context.fillStyle of ["white", ...layers]) context.fillRect(0, 0, 1, 1);
        return [...context.getImageData(0, 0, 1, 1).data].slice(0, 3);
    }
    return [...document.querySelectorAll(".gradio-container *")].flatMap(element => {
        if (!element.checkVisibility() || element.closest("button[disabled]")) return [];
        const makeSample = (name, color, minRatio = 4.5) =>
            [name, compositeColor(element, color), compositeColor(element, "#0000"), minRatio];
        const {color, borderColor} = getComputedStyle(element), {placeholder, type, value} = element;
        if (type === "checkbox") return [makeSample("checkbox", borderColor, 3)];
        const text = [...element.childNodes].find(node => node.nodeType === Node.TEXT_NODE && node.data.trim());
        return [
            ...placeholder ? [makeSample(placeholder, getComputedStyle(element, "::placeholder").color)] : [],
            ...text || type === "textarea" ? [makeSample(text?.data ?? value, color)] : [],
        ];
    });
}
